package conn

import (
	"math/bits"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
)

const (
	ticksPerTimeout = 32
	// Tick periods are powers of two, from 1 ms to about a minute.
	tickBuckets = 17

	// In a busy process a goroutine that a timer wakes runs next, unless a second
	// timer pushes it to the back of a queue that can be seconds long. Then the
	// next tick goes to one of the others, and there is one for every tick of a timeout.
	watchdogGoroutines = 2 * ticksPerTimeout
)

// watchdog ticks every connection of the process. Runtimes share it because
// timers of their own would displace each other, as above.
var watchdog struct {
	mu      sync.Mutex
	buckets [tickBuckets]bucket
	ticker  *time.Ticker
	period  atomic.Int64
	quit    chan struct{}
}

// bucket is the connections that share a tick period. A tick waits for no lock to find
// them, as a holder that was preempted would stop every heartbeat.
type bucket struct {
	conns sync.Map     // its keys are *Conn
	count atomic.Int64 // changed under the watchdog's lock
	last  atomic.Int64 // the uptime of its last tick
}

func (b *bucket) all(yield func(*Conn) bool) {
	b.conns.Range(func(c, _ any) bool { return yield(c.(*Conn)) })
}

func bucketPeriod(b int) time.Duration { return time.Millisecond << b }

func startWatching(c *Conn) {
	watchdog.mu.Lock()
	defer watchdog.mu.Unlock()
	b := &watchdog.buckets[min(max(bits.Len64(uint64(c.terms.Pace/ticksPerTimeout/time.Millisecond))-1, 0), tickBuckets-1)]
	if c.pulse.bucket = b; b.count.Load() == 0 {
		b.last.Store(int64(engine.Uptime()))
	}
	b.conns.Store(c, nil)
	b.count.Add(1)
	retime()
}

func stopWatching(c *Conn) {
	watchdog.mu.Lock()
	defer watchdog.mu.Unlock()
	c.pulse.bucket.conns.Delete(c)
	c.pulse.bucket.count.Add(-1)
	retime()
}

// watched yields the connections of the process that have not ended.
func watched(yield func(*Conn) bool) {
	for i := range tickBuckets {
		for c := range watchdog.buckets[i].all {
			if !yield(c) {
				return
			}
		}
	}
}

// retime runs the ticker at the shortest period in use, and not at all for no connection.
func retime() {
	w := &watchdog
	var period time.Duration
	for i := tickBuckets - 1; i >= 0; i-- {
		if w.buckets[i].count.Load() > 0 {
			period = bucketPeriod(i)
		}
	}
	switch old := time.Duration(w.period.Swap(int64(period))); {
	case period == old:
	case period == 0:
		w.ticker.Stop()
		close(w.quit)
	case old == 0:
		w.ticker, w.quit = time.NewTicker(period), make(chan struct{})
		for range watchdogGoroutines {
			go watch(w.ticker.C, w.quit)
		}
	default:
		w.ticker.Reset(period)
	}
}

func watch(ticks <-chan time.Time, quit <-chan struct{}) {
	var gauge engine.Gauge
	for {
		select {
		case <-quit:
			return
		case <-ticks:
		}
		shortest := time.Duration(watchdog.period.Load())
		writersLag := false
		for i := range tickBuckets {
			b, period := &watchdog.buckets[i], bucketPeriod(i)
			if elapsed, due := b.takeTick(period, shortest); due {
				for c := range b.all {
					grace := graceNeeded(c.terms.Pace, period)
					c.pulse.tick(elapsed, period, grace)
					writersLag = writersLag || grace > 0 && c.caps.StandIn != nil
				}
			}
		}
		if writersLag {
			go standInForWriters()
		}
		sampleRunQueue(shortest, &gauge)
	}
}

// takeTick reports whether the bucket's period is over, and the tick is the caller's to run.
func (b *bucket) takeTick(period, shortest time.Duration) (elapsed time.Duration, due bool) {
	if b.count.Load() == 0 {
		return 0, false
	}
	last, now := b.last.Load(), engine.Uptime()
	elapsed = now - time.Duration(last)
	return min(elapsed, 2*period), elapsed >= period-shortest/2 && b.last.CompareAndSwap(last, int64(now))
}
