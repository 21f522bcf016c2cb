package main

import (
	"cmp"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

// A Verbena server's addresses, in the order that it listens on them.
const (
	testAddr = iota
	fleetAddr
)

func serveVerbena(w *worker) {
	w.serveConns(func(c *runtime.Conn) error { return perf.Serve(w.ctx, w.rt, c) })
	w.serveConns(func(c *runtime.Conn) error { return echoAll(w.ctx, c) })
}

func connectVerbena(w *worker) measurer {
	tests := make([]*perf.Test, max(w.Active, 1))
	for i := range tests {
		tests[i] = must(perf.Open(w.ctx, w.rt, w.dial(w.Server[testAddr]), w.Spec))
	}
	idle := w.dialFleet()
	idle.park(w.ctx)
	run := w.timing(tests[0].Workload)
	switch {
	case len(tests) > 1:
		run = w.timing(crowd(tests))
	case w.Probe:
		run = probing(tests[0].Workload, tests[0].Bulk, w.Spec.Reads)
	}
	return func() reply {
		defer idle.checkAlive()
		return run()
	}
}

// crowd has connections share a run's operations, each on its own goroutine.
func crowd(tests []*perf.Test) perf.Workload {
	do := func(n int) error { return perf.Share(n, len(tests), func(i int) error { return tests[i].Do(1) }) }
	return perf.Workload{Do: do, Check: func() (err error) {
		for _, t := range tests {
			err = cmp.Or(err, t.Check())
		}
		return err
	}}
}
