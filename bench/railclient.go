package main

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

// railTest is the client of a railJob.
type railTest struct {
	*perf.Test
	w     *worker
	conn  *runtime.Conn
	rails int
	moved []int // by each rail, in the last doAndCount
}

// onRails connects, and works until there is a rail on each of the job's devices.
func onRails(measure func(*railTest) reply) func(*worker) measurer {
	return func(w *worker) measurer {
		t := &railTest{w: w, rails: strings.Count(w.Device, ",") + 1}
		w.Device = "" // it may begin on any
		t.conn = w.dial(w.Server[testAddr])
		t.Test = must(perf.Open(w.ctx, w.rt, t.conn, w.Spec))
		t.workUntil(t.allUp)
		return func() reply { return measure(t) }
	}
}

func (t *railTest) allUp() bool {
	rails := t.conn.Rails()
	return len(rails) == t.rails && !slices.ContainsFunc(rails, func(r runtime.Rail) bool { return !r.Up })
}

// workUntil returns the time of the longest operation.
func (t *railTest) workUntil(done func() bool) (longest time.Duration) {
	for deadline := time.Now().Add(pairTimeout); !done(); {
		began := time.Now()
		if began.After(deadline) {
			check(fmt.Errorf("its %d rails did not come up: %+v", t.rails, t.conn.Rails()))
		}
		check(t.Do(1))
		longest = max(longest, time.Since(began))
	}
	return longest
}

// doAndCount is Do, which also sets moved.
func (t *railTest) doAndCount(n int) error {
	before := t.conn.Rails()
	err := t.Do(n)
	t.moved = t.moved[:0]
	for i, r := range t.conn.Rails()[:len(before)] {
		t.moved = append(t.moved, int(r.Bytes-before[i].Bytes))
	}
	return err
}

// all counts each byte that was written as an operation.
func (t *railTest) all() reply {
	r := t.w.timing(perf.Workload{Do: t.doAndCount, Check: t.Check})()
	r.Result.Ops *= t.w.Spec.Size
	var shares []string
	losses := uint64(0)
	for i, rail := range t.conn.Rails() {
		shares, losses = append(shares, fmt.Sprintf("%s %.1f%%", rail.Device, 100*float64(t.moved[i])/float64(r.Result.Ops))), losses+rail.Losses
	}
	r.Output = fmt.Sprintf("%s; %d rails lost", strings.Join(shares, ", "), losses)
	return r
}

// least counts only the bytes of the rail that carried fewest.
func (t *railTest) least() reply {
	r := t.all()
	r.Result.Ops = slices.Min(t.moved)
	return r
}

// flap reports one operation, the longest.
func (t *railTest) flap() (r reply) {
	const flaps, downtime = 8, 500 * time.Millisecond
	began := time.Now()
	calm := t.workUntil(func() bool { return time.Since(began) > downtime })
	var stalls []string
	for i := range flaps {
		var over atomic.Bool
		go func() {
			check(fourCards.SetLink(i%t.rails, false))
			time.Sleep(downtime)
			check(fourCards.SetLink(i%t.rails, true))
			over.Store(true)
		}()
		stall := t.workUntil(func() bool { return over.Load() && t.allUp() })
		check(t.Check())
		r.Result = perf.Result{Ops: 1, Elapsed: max(r.Result.Elapsed, stall)}
		stalls = append(stalls, report.Nanoseconds.Format(float64(stall)))
	}
	r.Output = fmt.Sprintf("at each flap %s; before any %s", strings.Join(stalls, ", "), report.Nanoseconds.Format(float64(calm)))
	return r
}
