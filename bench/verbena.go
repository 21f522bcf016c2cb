package main

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

// A Verbena server's addresses, in the order that it listens on them.
const (
	testAddr = iota
	fleetAddr
)

func serveVerbena(w *worker) error {
	return errors.Join(
		w.serveConns(func(c *runtime.Conn) error { return perf.Serve(w.ctx, w.rt, c) }),
		w.serveConns(func(c *runtime.Conn) error { return echoAll(w.ctx, c) }))
}

func connectVerbena(w *worker) (measurer, error) {
	tests := make(crowd, max(w.Active, 1))
	for i := range tests {
		c, err := w.dial(w.Server[testAddr])
		if err != nil {
			return nil, err
		}
		if tests[i], err = perf.Open(w.ctx, w.rt, c, w.Spec); err != nil {
			return nil, err
		}
	}
	idle, err := w.dialFleet()
	if err != nil {
		return nil, err
	}
	idle.park(w.ctx)
	run := w.timing(tests[0].Workload)
	switch first := tests[0]; {
	case len(tests) > 1:
		run = w.timing(tests)
	case w.Probe:
		run = probing(first.Workload, first.Bulk, w.Spec.Reads)
	}
	return func() (reply, error) {
		r, err := run()
		return r, errors.Join(err, idle.alive())
	}, nil
}

// crowd is connections that share a run's operations, each on its own goroutine.
type crowd []*perf.Test

func (c crowd) Do(n int) error {
	return perf.Share(n, len(c), func(i int) error { return c[i].Do(1) })
}

func (c crowd) Check() error {
	for _, t := range c {
		if err := t.Check(); err != nil {
			return err
		}
	}
	return nil
}
