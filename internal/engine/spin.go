package engine

import (
	"os"
	"runtime"
	"runtime/metrics"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/hint"
)

const (
	usualSpin   = 200 * time.Microsecond
	longestSpin = 5 * time.Millisecond

	// Whatever a spinner does besides polling delays it, so each thing is as rare as it is dear.
	pollsPerLook   = 16  // at the clock and the context
	pollsInCrowd   = 2   // the same, while other goroutines need a processor
	pausesPerSpin  = 512 // in each, it offers its core to other threads
	pausesPerGauge = 16  // of Go's run queues
	minPauseGap    = 2 * time.Microsecond

	looksPerGlance = 256 // 1 to 10 µs, by the processor
	visitsPerPoll  = 16  // since a glance serves no other connection
)

// briefly is how long a waiter polls without result before it sleeps. It must
// outlast a sleeping peer's wake-up, or two ends that once fall asleep stay so.
// That takes far longer than usual under an emulator or in a sandbox, which show
// in the cost of a system call.
var briefly = sync.OnceValue(func() time.Duration {
	const samples, usualCall, callsPerSpin = 16, 400 * time.Nanosecond, 8192
	quickest := time.Hour
	for range samples {
		start := Uptime()
		os.Getppid()
		quickest = min(quickest, Uptime()-start)
	}
	return min(max(callsPerSpin*(quickest-usualCall), usualSpin), longestSpin)
})

// spinner is the record of how well spinning has paid.
type spinner struct {
	briefly       time.Duration
	betweenPauses time.Duration
	spins         backoff
	glances       backoff
	rivals        rivals
	takingTurns   atomic.Bool // the last yield ran another thread, briefly, as a peer on this core would
	crowded       atomic.Bool // in the last spin that looked, other goroutines needed a processor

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

// Uptime is a clock that is cheaper to read than time.Now.
func Uptime() time.Duration { return time.Since(epoch) }

// spin polls until s is fired or polling stops paying. The keeper spins with
// its own signal, and stops as soon as a waiter comes.
func (g *Group) spin(s *Signal, done <-chan struct{}) {
	isKeeper := s == &g.keeperSignal
	forever := g.mode == Busy && !isKeeper
	if !forever && g.spins.skip() {
		return
	}
	if g.takingTurns.Load() && !s.OneSided {
		if g.tryPoll(); !s.Fired() {
			g.offerCore(Uptime())
		}
	}
	var lastNews, nextPause time.Duration
	// A waiter that has just woken a goroutine, as the reader of a server does, keeps that one from this processor.
	polls, stride, pauses := pollsPerLook, pollsPerLook, 0
	crowded, gaveWay := g.crowded.Load(), false
	if crowded {
		polls, stride = 1, pollsInCrowd
	}
	for ; ; polls = stride {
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
		t := Uptime()
		mayBeCrowded := crowded || found // a completion may have woken a goroutine
		switch {
		case lastNews == 0:
			lastNews, nextPause = t, t+g.betweenPauses
		case found:
			g.spins.paid()
			lastNews = t
		case !forever && t-lastNews > g.rivals.patience(t, g.briefly):
			g.spins.failed()
			return
		case t > nextPause:
			if !s.OneSided {
				g.offerCore(t)
			}
			mayBeCrowded = mayBeCrowded || pauses%pausesPerGauge == 0
			nextPause, pauses = Uptime()+g.betweenPauses, pauses+1
		}
		if mayBeCrowded {
			crowded = g.giveWay(isKeeper)
			if gaveWay = gaveWay || crowded; gaveWay != g.crowded.Load() {
				g.crowded.Store(gaveWay)
			}
		}
	}
}

// offerCore lets other threads run, unless that has cost too much of late.
func (g *Group) offerCore(now time.Duration) {
	taken := false
	if !g.rivals.present(now) {
		yieldThread()
		end := Uptime()
		g.rivals.note(now, end, g.briefly)
		taken = end-now > 2*g.betweenPauses
	}
	if taken != g.takingTurns.Load() {
		g.takingTurns.Store(taken)
	}
}

// giveWay lets other goroutines run, and reports whether any was waiting to.
func (g *Group) giveWay(isKeeper bool) bool {
	gauge := &g.waiterGauge
	if isKeeper {
		gauge = &g.keeperGauge
	}
	crowded := gauge.Runnable() > 0
	if crowded {
		runtime.Gosched()
	}
	return crowded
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

// Glance spins on ready for a moment, in place of a wait. That is quicker by all that a poll
// costs, but is only for a caller that keeps coming back, in a process with processors to spare.
func (g *Group) Glance(ready func() bool) {
	if g.mode == Sleep || !g.lazy.Load() || g.crowded.Load() || g.takingTurns.Load() || g.glances.skip() {
		return
	}
	if g.visits.Add(1)%visitsPerPoll == 0 && g.tryPoll() > 0 {
		return
	}
	for range looksPerGlance {
		if ready() {
			g.glances.paid()
			return
		}
		hint.Spinning()
	}
	g.glances.failed()
}

// Visit is for a caller that is served without ever waiting. It keeps the keeper from
// competing with that one, and so polls for the others in its place.
func (g *Group) Visit() {
	if g.visits.Add(1); g.lazy.Load() {
		g.tryPoll()
		return
	}
	g.noteReturn()
	g.noteDeparture()
	g.handOver()
}
