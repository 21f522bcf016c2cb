package rpc

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/observe"
	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/runtime"
)

func hooksOf(c *runtime.Conn) *observe.Hooks { return &(*conn.Conn)(c).Env().Hooks }

func (c *Client) callObserved(ctx context.Context, observer *observe.Calls, r *request, reply []byte) ([]byte, error) {
	call := &observe.Call{Began: time.Now(), Method: r.method, Headers: r.headers, Address: c.address}
	ctx, end := observer.Begin(ctx, call)
	r.headers = call.Headers
	reply, s, err := c.deliver(ctx, r, reply)
	if s != nil {
		call.Transport = string(s.conn.Info().Transport)
	}
	end(err)
	return reply, err
}

// watchedJob is what an observer is told of a job. A nil one does nothing.
type watchedJob struct {
	observer *observe.Calls
	call     observe.Call
	finish   observe.End
}

func (j *job) watch(observer *observe.Calls, f *rpcwire.Frame) {
	j.watched = &watchedJob{observer: observer, call: observe.Call{
		Began: time.Now(), AtServer: true, Method: string(f.Method), Known: j.method != nil, Transport: string(j.sc.conn.Info().Transport),
	}}
	// A call that reaches no handler belongs to its trace too.
	if headers := rpcwire.Headers(f.Data[:min(f.HeadersSize, len(f.Data))]); headers.Check() == nil {
		j.watched.call.Headers = headers
	}
}

// begin returns the handler's context.
func (w *watchedJob) begin(j *job) context.Context {
	if w == nil {
		return j.ctx
	}
	w.call.Headers = j.ctx.headers // an Offer came without them
	ctx, finish := w.observer.Begin(j.ctx, &w.call)
	w.finish = finish
	return ctx
}

func (w *watchedJob) end(j *job, reply *rpcwire.Frame) {
	if w == nil {
		return
	}
	if w.finish == nil {
		_, w.finish = w.observer.Begin(j.ctx, &w.call)
	}
	switch {
	case reply.Status == rpcwire.OK:
		w.finish(nil)
	case reply.Status == rpcwire.Failed && j.ctx.Err() != nil: // its caller left
		w.finish(j.ctx.Err())
	default:
		w.finish(replyError(reply, w.call.Method))
	}
}
