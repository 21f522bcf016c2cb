package main

import (
	"context"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

const loopback = "127.0.0.1:0"

// worker is a job's client or its server. Listening adds to the job's Server.
type worker struct {
	job
	ctx context.Context
	rt  *runtime.Runtime // if the job has a transport
}

func (j job) newWorker(ctx context.Context) *worker {
	w := &worker{job: j, ctx: ctx}
	if j.Transport != "" {
		w.rt = must(runtime.New(runtime.Config{Transports: []runtime.Transport{j.Transport}, Device: j.Device, Poll: j.Poll, MaxMemory: j.MaxMemory}))
	}
	return w
}

func (w *worker) listenPlain() net.Listener {
	l := must(net.Listen("tcp", loopback))
	w.Server = append(w.Server, l.Addr().String())
	return l
}

func (w *worker) listen() *runtime.Listener {
	if w.OwnSocket {
		return w.rt.NewListener(w.listenPlain())
	}
	l := must(w.rt.Listen(loopback))
	w.Server = append(w.Server, l.Addr().String())
	return l
}

func (w *worker) dial(addr string) (c *runtime.Conn) {
	if w.OwnSocket {
		c = must(w.rt.Client(w.ctx, must(net.Dial("tcp", addr))))
	} else {
		c = must(w.rt.Dial(w.ctx, addr))
	}
	if info := c.Info(); info.Transport != w.Transport || w.Device != "" && info.Device != w.Device {
		check(fmt.Errorf("the connection uses %s on %s, not %s %s", info.Transport, info.Device, w.Transport, w.Device))
	}
	return c
}

// netListen listens for streams on the job's transport, or for plain sockets if it has none.
func (w *worker) netListen() net.Listener {
	if w.Transport == "" {
		return w.listenPlain()
	}
	return stream.NewListener(w.listen())
}

// netDial is the other end of netListen.
func (w *worker) netDial(_ context.Context, addr string) (net.Conn, error) {
	if w.Transport == "" {
		return net.Dial("tcp", addr)
	}
	return stream.New(w.dial(addr)), nil
}

func (w *worker) serveConns(serve func(*runtime.Conn) error) {
	l := w.listen()
	go acceptAll(w, func() (*runtime.Conn, error) { return l.Accept(w.ctx) }, serve)
}

func acceptAll[Conn any](w *worker, accept func() (Conn, error), serve func(Conn) error) {
	for {
		c, err := accept()
		if err != nil {
			w.complain(err)
			return
		}
		go func() { w.complain(serve(c)) }()
	}
}

func (w *worker) serveCalls(server *rpc.Server) {
	l := w.listen()
	go func() { w.complain(server.Serve(l)) }()
}

func (w *worker) newClient() *rpc.Client {
	return rpc.NewClient(func(context.Context) (*runtime.Conn, error) { return w.dial(w.Server[0]), nil })
}

// complain reports a server's error, unless the process is ending anyway, as it
// soon does when its client's has.
func (w *worker) complain(err error) {
	if err == nil {
		return
	}
	select {
	case <-w.ctx.Done():
	case <-time.After(5 * time.Second):
		fmt.Fprintln(os.Stderr, "bench: the server:", err)
	}
}
