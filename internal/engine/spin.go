package engine

import (
	"os"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"
)

const (
	usualSpin   = 200 * time.Microsecond
	longestSpin = 5 * time.Millisecond
	// A look at the clock and the scheduler costs several polls. A slow machine
	// makes fewer between looks, so that it yields its core as promptly.
	usualPollsPerLook = 32
)

// briefly is how long a waiter polls without result before it sleeps. It must
// outlast a sleeping peer's wake-up, or two ends that once fall asleep stay so.
// That takes far longer than usual under an emulator or in a sandbox, which show
// in the cost of a system call.
var briefly = sync.OnceValue(func() time.Duration {
	const samples, usualCall, callsPerSpin = 16, 400 * time.Nanosecond, 8192
	quickest := time.Hour
	for range samples {
		start := now()
		os.Getppid()
		quickest = min(quickest, now()-start)
	}
	return min(max(callsPerSpin*(quickest-usualCall), usualSpin), longestSpin)
})

// spinner is the record of how well spinning has paid.
type spinner struct {
	briefly      time.Duration
	pollsPerLook int
	spins        backoff
	renewed      atomic.Int64 // when renewSlice last yielded
	crowded      atomic.Bool  // at the last look, other goroutines needed a processor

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
	if !forever && g.spins.skip() {
		return
	}
	gauge := &g.waiterGauge
	if isKeeper {
		gauge = &g.keeperGauge
	}
	g.renewSlice(s, gauge)
	var deadline time.Duration
	pollsPerLook := g.pollsPerLook
	polls := pollsPerLook
	if g.crowded.Load() {
		polls = 1
	}
	for activity := g.activity.Load(); ; polls = pollsPerLook {
		found := false
		for ; polls > 0 && !found; polls-- {
			found = g.tryPoll() > 0
			if s.Fired() {
				g.spins.paid()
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
			activity, deadline = moved, now()+g.briefly
		case found || moved != activity:
			g.spins.paid()
			activity, deadline = moved, now()+g.briefly
		case !forever && now() > deadline:
			g.spins.failed()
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

// renewSlice passes through the scheduler before the goroutine's time slice ends,
// if that costs nobody anything. A waiter that never blocks is otherwise caught
// inside a C call and loses its processor, and the runtime's monitor thread then
// wakes every 20 µs for a while.
func (g *Group) renewSlice(s *Signal, gauge *Gauge) {
	const waitsPerLook, interval = 8, 4 * time.Millisecond
	if s.ticket%waitsPerLook != 0 {
		return
	}
	if t := now(); t-time.Duration(g.renewed.Load()) > interval {
		if g.renewed.Store(int64(t)); gauge.Runnable() == 0 {
			runtime.Gosched()
		}
	}
}

// backoff makes something that keeps failing ever rarer: after n failures in a
// row, the next 2^(n-1)-1 tries are skipped.
type backoff struct{ failures, skips atomic.Int32 }

const maxFailures = 7

func (b *backoff) skip() bool { return b.skips.Load() > 0 && b.skips.Add(-1) >= 0 }

func (b *backoff) paid() {
	if b.failures.Load() != 0 {
		b.failures.Store(0)
	}
}

func (b *backoff) failed() {
	n := min(b.failures.Load()+1, maxFailures)
	b.failures.Store(n)
	b.skips.Store(1<<(n-1) - 1)
}
