package engine

import (
	"runtime"
	"runtime/metrics"
	"sync/atomic"
	"time"
)

const (
	// briefly is how long a waiter polls without result before it sleeps.
	briefly = 200 * time.Microsecond
	// A look at the clock and the scheduler costs several polls.
	pollsPerLook = 32
	// After n failed spins in a row, 2^(n-1)-1 waits go straight to sleep.
	maxFailures = 7
)

// spinner is the record of how well spinning has paid.
type spinner struct {
	failures atomic.Int32
	skips    atomic.Int32
	crowded  atomic.Bool // at the last look, other goroutines needed a processor

	waiterGauge, keeperGauge Gauge
}

// Gauge reads the length of the scheduler's run queues. It is for one goroutine at a time.
type Gauge struct{ sample [1]metrics.Sample }

// Runnable returns how many goroutines are waiting for a processor.
func (r *Gauge) Runnable() int {
	r.sample[0].Name = "/sched/goroutines/runnable:goroutines"
	metrics.Read(r.sample[:])
	return int(r.sample[0].Value.Uint64())
}

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// spin polls until s is fired or polling stops paying. The keeper spins with
// its own signal, and stops as soon as a waiter comes.
func (g *Group) spin(s *Signal, done <-chan struct{}) {
	isKeeper := s == &g.keeperSignal
	forever := g.mode == Busy && !isKeeper
	if !forever && g.skips.Load() > 0 {
		g.skips.Add(-1)
		return
	}
	gauge := &g.waiterGauge
	if isKeeper {
		gauge = &g.keeperGauge
	}
	var deadline time.Duration
	polls := pollsPerLook
	if g.crowded.Load() {
		polls = 1
	}
	for activity := g.activity.Load(); ; polls = pollsPerLook {
		found := false
		for ; polls > 0 && !found; polls-- {
			found = g.tryPoll() > 0
			if s.Fired() {
				g.spinPaid()
				return
			}
			if isKeeper && g.visits.Load() != s.ticket {
				return
			}
		}
		if ended(done) || g.stopped.Load() || !isKeeper && g.outranked(s) {
			return
		}
		switch moved := g.activity.Load(); {
		case deadline == 0:
			activity, deadline = moved, now()+briefly
		case found || moved != activity:
			g.spinPaid()
			activity, deadline = moved, now()+briefly
		case !forever && now() > deadline:
			g.spinFailed()
			return
		default:
			yieldThread()
		}
		crowded := gauge.Runnable() > 0
		if crowded != g.crowded.Load() {
			g.crowded.Store(crowded)
		}
		if crowded {
			runtime.Gosched()
		}
	}
}

func (g *Group) spinPaid() {
	if g.failures.Load() != 0 {
		g.failures.Store(0)
	}
}

func (g *Group) spinFailed() {
	n := min(g.failures.Load()+1, maxFailures)
	g.failures.Store(n)
	g.skips.Store(1<<(n-1) - 1)
}
