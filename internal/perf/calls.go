package perf

import (
	"context"

	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

// Method is the name under which [EchoHandler] is called.
const Method = "echo"

// EchoHandler replies with the request.
func EchoHandler(_ context.Context, req, reply []byte) ([]byte, error) {
	return append(reply, req...), nil
}

// Call is an echo by some RPC system. It appends the answer to reply.
type Call func(req, reply []byte) ([]byte, error)

type caller struct {
	req, reply []byte
	unchecked  bool
	_          [72]byte // keeps callers off each other's cache lines
}

// Calls is a workload of spec.Depth callers, each with a request of its own.
func Calls(spec Spec, call Call) Workload {
	callers := make([]caller, max(spec.Depth, 1))
	for i := range callers {
		callers[i].req = make([]byte, spec.Size)
		Scramble(callers[i].req)
	}
	callOnce := func(i int) (err error) {
		c := &callers[i]
		c.reply, err = call(c.req, c.reply[:0])
		c.unchecked = true
		return err
	}
	check := func() error {
		for i := range callers {
			if c := &callers[i]; c.unchecked {
				if err := CheckEcho(c.req, c.reply); err != nil {
					return err
				}
				c.unchecked = false
			}
		}
		return nil
	}
	return Workload{func(n int) error { return Share(n, len(callers), callOnce) }, check}
}

func newCalls(e *end) Workload {
	e.client = rpc.NewClient(func(context.Context) (*runtime.Conn, error) { return e.conn, e.conn.Err() })
	return Calls(e.Spec, func(req, reply []byte) ([]byte, error) { return e.client.Call(e.ctx, Method, req, reply) })
}

func (e *end) serveCalls() error {
	server := rpc.NewServer(rpc.ServerConfig{})
	defer server.Close()
	defer context.AfterFunc(e.ctx, func() { _ = server.Close() })()
	server.Handle(Method, EchoHandler)
	return server.ServeConn(e.conn)
}
