package rpc

import (
	"context"
	"errors"
	"fmt"
	"log"
	"runtime/debug"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rpcwire"
)

type stage uint8

const (
	arrived   stage = iota
	hungry          // it waits for memory for its request
	receiving       // it waits for the pieces
	parked          // it has no memory, and is not in line for any
	queued          // it waits for a worker
	running
	replying // its reply is a body in the outbox
)

// job is a call at the server.
type job struct {
	task func() // runAndSend, bound once so that starting a job allocates nothing
	link fifo.Link[job]

	sc      *serverConn
	id      uint16
	stage   stage
	charge  int
	arrival uint64 // its place in the order of the queues
	method  *method
	ctx     *callContext
	watched *watchedJob // nil unless the runtime has an observer
	request store
	upload

	headersSize int // they stay in the request until the handler starts

	expected int // the size of its reply, as booked in that period of pacing
	period   uint64
	reply    store // the handler's scratch space, and then what holds body
	body     body
}

var jobs sync.Pool

func newJob(sc *serverConn, f *rpcwire.Frame) *job {
	j, ok := jobs.Get().(*job)
	if !ok {
		j = new(job)
		j.task = j.runAndSend
	}
	j.sc, j.id, j.charge, j.headersSize = sc, f.ID, rpcwire.Charge(f.RequestSize()), f.HeadersSize
	j.method, j.ctx = sc.server.methods.find(f.Method), &callContext{conn: sc.conn}
	if f.Timeout > 0 {
		j.ctx.deadline = time.Now().Add(f.Timeout)
	}
	if observer := hooksOf(sc.conn).Calls.Load(); observer != nil {
		j.watch(observer, f)
	}
	return j
}

func (j *job) recycle() {
	j.sc.dropRequest(j)
	j.sc.budget.replies.free(&j.reply)
	*j = job{task: j.task}
	jobs.Put(j)
}

func (j *job) borrow(token []byte) error {
	if len(token) == 0 {
		return nil
	}
	region, err := j.sc.conn.Borrow(token)
	if err == nil {
		lease.Isolate(mem.Remote(region)) // so that its writes hold up no other call
		j.ctx.region = &region
	}
	return err
}

// release ends the context and the lease. It comes before the reply, so that the
// caller finds its memory free without asking.
func (j *job) release() {
	j.ctx.end(context.Canceled)
	if j.ctx.region != nil {
		_ = j.ctx.region.Release()
	}
}

func (j *job) runAndSend() {
	sc := j.sc
	if sc.backedUp() && sc.putBack(j) {
		return
	}
	crowded := j.run(false)
	sc.out.flush(context.Background(), crowded)
}

// run calls the handler, queues the reply and gives up the permit. It reports
// whether other calls of the connection are unanswered.
func (j *job) run(byReader bool) (crowded bool) {
	sc, paced := j.sc, j.expected > 0 && !byReader // which starts the next one itself
	var reply rpcwire.Frame
	returned := false
	defer func() {
		if !returned {
			reply = j.crashed(recover())
		}
		j.watched.end(j, &reply)
		j.release()
		sc.mu.Lock()
		sc.handled(j, &reply)
		crowded = sc.active > 0
		paced = paced && sc.pacing.queue.Front() != nil
		sc.mu.Unlock()
		if sc.workers.release(sc); paced {
			sc.startQueued()
		}
		if !returned {
			sc.out.flushLater() // after runtime.Goexit nobody else would
		}
	}()
	reply = j.invoke(j.newScratch())
	returned = true
	return false
}

func (j *job) invoke(scratch []byte) rpcwire.Frame {
	var data []byte
	request, err := j.takeHeaders()
	if err == nil {
		err = j.ctx.Err()
	}
	if err == nil {
		ctx, start := j.watched.begin(j), now()
		data, err = j.method.handler(ctx, slices.Clip(request), scratch)
		j.method.note(now()-start, len(data))
	}
	if err == nil && j.ctx.region != nil {
		if err = lease.Settle(j.ctx, mem.Remote(*j.ctx.region)); err != nil {
			err = fmt.Errorf("the handler of %q returned no error, but a request through the lent region failed: %w", j.method.name, err)
		}
	}
	if err != nil {
		return j.failure(err)
	}
	reply := rpcwire.Frame{Kind: rpcwire.Reply, Data: data}
	if size, limit := reply.Size(), j.sc.out.limit; size > limit {
		reply.Status, reply.Data = rpcwire.TooLarge, []byte(describeSize(size, limit))
	}
	return reply
}

func (j *job) failure(err error) rpcwire.Frame {
	if errors.Is(j.ctx.Err(), context.DeadlineExceeded) {
		return rpcwire.Frame{Status: rpcwire.Expired}
	}
	reply := rpcwire.Frame{Status: rpcwire.Failed, Data: []byte(err.Error())}
	if remote, ok := errors.AsType[*RemoteError](err); ok {
		if reply.Code = remote.Code; string(reply.Data) == remote.Error() {
			reply.Data = []byte(remote.Message)
		}
	}
	return reply
}

// crashed reports a handler that did not return. What a panic says may be
// private, so that stays in the server's log.
func (j *job) crashed(value any) rpcwire.Frame {
	text := "it called runtime.Goexit"
	if value != nil {
		text = fmt.Sprint(value)
	}
	if l := logger(j.sc.conn); l.Core().Enabled(zap.ErrorLevel) {
		l.Error("rpc handler panicked", zap.String("method", j.method.name), zap.String("panic", text), zap.Stack("stack"))
	} else {
		log.Printf("rpc: the handler of %q panicked, serving %v: %q\n%s", j.method.name, j.sc.conn.Info().RemoteAddr, text, debug.Stack())
	}
	return rpcwire.Frame{Status: rpcwire.Failed, Data: fmt.Appendf(nil, "the handler of %q panicked; see the server's log", j.method.name)}
}
