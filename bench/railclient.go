package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"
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
	moved []int // by each rail, in the last Do
}

// onRails connects, and works until there is a rail on each of the job's devices.
func onRails(measure func(*railTest) (reply, error)) func(*worker) (measurer, error) {
	return func(w *worker) (_ measurer, err error) {
		t := &railTest{w: w, rails: strings.Count(w.Device, ",") + 1}
		w.Device = "" // it may begin on any
		if t.conn, err = w.dial(w.Server[testAddr]); err != nil {
			return nil, err
		}
		if t.Test, err = perf.Open(w.ctx, w.rt, t.conn, w.Spec); err != nil {
			return nil, err
		}
		_, err = t.workUntil(t.allUp)
		return func() (reply, error) { return measure(t) }, err
	}
}

func (t *railTest) allUp() bool {
	rails := t.conn.Rails()
	return len(rails) == t.rails && !slices.ContainsFunc(rails, func(r runtime.Rail) bool { return !r.Up })
}

// workUntil returns the time of the longest operation.
func (t *railTest) workUntil(done func() bool) (longest time.Duration, err error) {
	for deadline := time.Now().Add(pairTimeout); err == nil && !done(); {
		began := time.Now()
		if began.After(deadline) {
			return 0, fmt.Errorf("its %d rails did not come up: %+v", t.rails, t.conn.Rails())
		}
		err = t.Test.Do(1)
		longest = max(longest, time.Since(began))
	}
	return longest, err
}

func (t *railTest) Do(n int) error {
	before := t.conn.Rails()
	err := t.Test.Do(n)
	t.moved = t.moved[:0]
	for i, r := range t.conn.Rails()[:len(before)] {
		t.moved = append(t.moved, int(r.Bytes-before[i].Bytes))
	}
	return err
}

// all counts each byte that was written as an operation.
func (t *railTest) all() (reply, error) {
	r, err := t.w.timing(t)()
	if err != nil {
		return r, err
	}
	r.Result.Ops *= t.w.Spec.Size
	var shares []string
	losses := uint64(0)
	for i, rail := range t.conn.Rails() {
		shares, losses = append(shares, fmt.Sprintf("%s %.1f%%", rail.Device, 100*float64(t.moved[i])/float64(r.Result.Ops))), losses+rail.Losses
	}
	r.Output = fmt.Sprintf("%s; %d rails lost", strings.Join(shares, ", "), losses)
	return r, nil
}

// least counts only the bytes of the rail that carried fewest.
func (t *railTest) least() (reply, error) {
	r, err := t.all()
	if err == nil {
		r.Result.Ops = slices.Min(t.moved)
	}
	return r, err
}

// flap reports one operation, the longest.
func (t *railTest) flap() (r reply, _ error) {
	const flaps, downtime = 8, 500 * time.Millisecond
	began := time.Now()
	calm, err := t.workUntil(func() bool { return time.Since(began) > downtime })
	if err != nil {
		return r, err
	}
	var stalls []string
	for i := range flaps {
		over := make(chan error, 1)
		go func() {
			err := fourCards.SetLink(i%t.rails, false)
			time.Sleep(downtime)
			over <- errors.Join(err, fourCards.SetLink(i%t.rails, true))
		}()
		stall, err := t.workUntil(func() bool { return len(over) > 0 && t.allUp() })
		if err = errors.Join(err, <-over, t.Check()); err != nil {
			return r, err
		}
		r.Result = perf.Result{Ops: 1, Elapsed: max(r.Result.Elapsed, stall)}
		stalls = append(stalls, report.Nanoseconds.Format(float64(stall)))
	}
	r.Output = fmt.Sprintf("at each flap %s; before any %s", strings.Join(stalls, ", "), report.Nanoseconds.Format(float64(calm)))
	return r, nil
}
