package conn

import (
	"math/bits"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
)

const (
	ticksPerTimeout = 16
	// Tick periods are powers of two, from 1 ms to about a minute.
	tickBuckets = 17

	// In a busy process a goroutine that a timer wakes runs next, unless a second
	// timer pushes it to the back of a queue that can be seconds long. Then the
	// next tick goes to one of the others.
	watchdogGoroutines = 6
)

// watchdog ticks every connection of the process. Runtimes share it because
// timers of their own would displace each other, as above.
var watchdog struct {
	mu      sync.Mutex
	buckets [tickBuckets]struct {
		conns []*Conn
		last  time.Time
	}
	ticker *time.Ticker
	period time.Duration
	quit   chan struct{}
}

func bucketPeriod(b int) time.Duration { return time.Millisecond << b }

func startWatching(c *Conn) {
	w := &watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	c.bucket = min(max(bits.Len64(uint64(c.pace/ticksPerTimeout/time.Millisecond))-1, 0), tickBuckets-1)
	b := &w.buckets[c.bucket]
	if len(b.conns) == 0 {
		b.last = time.Now()
	}
	b.conns = append(b.conns, c)
	c.place = len(b.conns)
	retime()
}

func stopWatching(c *Conn) {
	w := &watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	if c.place == 0 {
		return
	}
	b := &w.buckets[c.bucket]
	last := len(b.conns) - 1
	b.conns[c.place-1], b.conns[last].place = b.conns[last], c.place
	b.conns[last], b.conns, c.place = nil, b.conns[:last], 0
	retime()
}

// retime runs the ticker at the shortest period in use, and not at all for no connection.
func retime() {
	w := &watchdog
	var period time.Duration
	for i := tickBuckets - 1; i >= 0; i-- {
		if len(w.buckets[i].conns) > 0 {
			period = bucketPeriod(i)
		}
	}
	switch {
	case period == w.period:
	case period == 0:
		w.ticker.Stop()
		close(w.quit)
	case w.period == 0:
		w.ticker, w.quit = time.NewTicker(period), make(chan struct{})
		for range watchdogGoroutines {
			go watch(w.ticker.C, w.quit)
		}
	default:
		w.ticker.Reset(period)
	}
	w.period = period
}

func watch(ticks <-chan time.Time, quit <-chan struct{}) {
	var (
		due   []*Conn
		gauge engine.Gauge
	)
	for {
		select {
		case <-quit:
			return
		case <-ticks:
		}
		for i := range tickBuckets {
			var elapsed time.Duration
			due, elapsed = takeDue(i, due[:0])
			for _, c := range due {
				c.tick(elapsed, bucketPeriod(i), &gauge)
			}
			clear(due)
		}
	}
}

// takeDue appends a bucket's connections if its period is over.
func takeDue(bucket int, due []*Conn) ([]*Conn, time.Duration) {
	w := &watchdog
	w.mu.Lock()
	defer w.mu.Unlock()
	b, period := &w.buckets[bucket], bucketPeriod(bucket)
	if len(b.conns) == 0 {
		return due, 0
	}
	elapsed := time.Since(b.last)
	if elapsed < period-w.period/2 {
		return due, 0
	}
	b.last = b.last.Add(elapsed)
	return append(due, b.conns...), min(elapsed, 2*period)
}
