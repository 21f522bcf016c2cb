package main

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
)

// probePause lets a load get ahead of a probe. Without it, many quick probes in
// a gap of the load would also outweigh the one that waited.
const probePause = time.Millisecond

// probing times single operations of w, counting only those that begin while
// load is doing n of its own. With no load, all count.
func probing(w, load perf.Workload, n int) measurer {
	if load.Do == nil {
		load = rest
	}
	return func() (r reply) {
		for start := time.Now(); time.Since(start) < runLength; {
			ended := make(chan error, 1)
			go func() { ended <- load.Do(n) }()
			for time.Sleep(probePause); len(ended) == 0; time.Sleep(probePause) {
				began := time.Now()
				check(w.Do(1))
				took := time.Since(began)
				r.Result.Ops++
				r.Result.Elapsed += took
				r.Result.Times.Add(took)
			}
			check(<-ended)
		}
		if r.Result.Ops == 0 {
			check(errors.New("the load always ended before a probe could begin"))
		}
		check(errors.Join(w.Check(), load.Check()))
		return r
	}
}

// rest is no load.
var rest = perf.Workload{
	Do:    func(int) error { time.Sleep(runLength); return nil },
	Check: func() error { return nil },
}

const (
	lendMethod = "swap"
	lentTail   = 64 // the bytes that show that the buffer travelled
)

// serveLend's handler reads all that it is lent, and writes it back with the request at its end.
// It replies with the end that it read.
func serveLend(w *worker) {
	local := must(w.rt.Alloc(w.Spec.Bulk))
	server := rpc.NewServer(rpc.ServerConfig{})
	server.Handle(perf.Method, perf.EchoHandler)
	server.Handle(lendMethod, func(ctx context.Context, req, reply []byte) ([]byte, error) {
		lent, _ := rpc.RegionFrom(ctx) // Read refuses the zero region
		if err := rpc.ConnFrom(ctx).Read(ctx, lent, local); err != nil {
			return nil, err
		}
		reply = append(reply, tail(local)...)
		copy(tail(local), req)
		return reply, rpc.ConnFrom(ctx).Write(ctx, lent, local)
	})
	w.serveCalls(server)
}

func tail(r mr.LocalMemoryRegion) []byte { return r.Bytes()[r.Len()-lentTail:] }

func connectLend(w *worker) measurer {
	buf := must(w.rt.Alloc(w.Spec.Bulk))
	perf.Scramble(buf.Bytes())
	client := w.newClient()
	calls := perf.Calls(w.Spec, func(req, reply []byte) ([]byte, error) { return client.Call(w.ctx, perf.Method, req, reply) })
	lends := perf.Calls(perf.Spec{Size: lentTail}, func(req, reply []byte) ([]byte, error) {
		before := bytes.Clone(tail(buf))
		read, err := client.CallLend(w.ctx, lendMethod, req, nil, buf, mr.Read|mr.Write)
		if err != nil {
			return nil, err
		}
		return append(reply, tail(buf)...), perf.CheckEcho(before, read)
	})
	return probing(calls, lends, 1)
}
