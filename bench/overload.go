package main

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/rpc"
)

func serveOverload(w *worker) {
	server := rpc.NewServer(rpc.ServerConfig{Workers: 8})
	server.Handle(perf.Method, func(ctx context.Context, req, reply []byte) ([]byte, error) {
		time.Sleep(2 * time.Millisecond) // so that the server is what is overloaded, not the clients
		return perf.EchoHandler(ctx, req, reply)
	})
	w.serveCalls(server)
}

// One client would offer no more than its window, however many callers it had.
const overloadClients = 32

func connectOverload(w *worker) measurer {
	var clients [overloadClients]*rpc.Client
	for i := range clients {
		clients[i] = w.newClient()
	}
	var turn atomic.Uint32
	return w.timing(perf.Calls(w.Spec, func(req, reply []byte) ([]byte, error) {
		return clients[turn.Add(1)%overloadClients].Call(w.ctx, perf.Method, req, reply)
	}))
}
