package main

import (
	"context"
	"time"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
	"github.com/verbena-rdma/verbena/stream"
)

func serveStream(ctx context.Context, j job) ([]string, error) {
	l, err := j.listen()
	if err != nil {
		return nil, err
	}
	return j.acceptBytes(ctx, stream.NewListener(l)), nil
}

func connectStream(ctx context.Context, j job) (measurer, error) {
	rt, err := j.newRuntime()
	if err != nil {
		return nil, err
	}
	c, err := j.dial(ctx, rt, j.Server[0])
	if err != nil {
		return nil, err
	}
	return j.timing(newBytes(stream.New(c), j.Spec)), nil
}

func serveOverload(ctx context.Context, j job) ([]string, error) {
	l, err := j.listen()
	if err != nil {
		return nil, err
	}
	server := rpc.NewServer(rpc.ServerConfig{Workers: 8})
	server.Handle(perf.Method, func(ctx context.Context, req, reply []byte) ([]byte, error) {
		time.Sleep(100 * time.Microsecond)
		return perf.EchoHandler(ctx, req, reply)
	})
	go func() { complain(ctx, server.Serve(l)) }()
	return []string{l.Addr().String()}, nil
}

func connectOverload(ctx context.Context, j job) (measurer, error) {
	rt, err := j.newRuntime()
	client := rpc.NewClient(func(ctx context.Context) (*runtime.Conn, error) { return j.dial(ctx, rt, j.Server[0]) })
	return j.timing(perf.Calls(j.Spec, func(req, reply []byte) ([]byte, error) {
		return client.Call(ctx, perf.Method, req, reply)
	})), err
}

func (j job) listen() (*runtime.Listener, error) {
	rt, err := j.newRuntime()
	if err != nil {
		return nil, err
	}
	return rt.Listen(loopback)
}
