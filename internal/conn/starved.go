package conn

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// timeSlice is how long Go lets a goroutine compute while others wait.
	timeSlice = 10 * time.Millisecond
	// A stall lasts one turn of the run queue, whose slices may run over.
	turnsOfGrace = 3
	// The kernel alone can cause a shorter wait than this.
	minStarvation = 40 * time.Millisecond
	maxGrace      = time.Minute
)

// runQueue measures how long this process keeps a preempted goroutine waiting.
//
// Timers run on time however long that is, but a heartbeat needs its
// connection's locks, and their holder may be the goroutine that was preempted.
// So a starved process says so while it still can, and both ends then allow for
// one such stall.
var runQueue struct {
	joined   atomic.Int64 // the uptime at which a goroutine joined it to find out
	lastWait atomic.Int64
	length   atomic.Int64 // as that goroutine found it; negative while it is finding out
}

// turnOf supposes that each of n goroutines computes.
func turnOf(n int) time.Duration { return time.Duration(n/runtime.GOMAXPROCS(0)) * timeSlice }

// longestTurn does not count the runnable goroutines itself, because that takes a lock.
func longestTurn() time.Duration {
	if n := runQueue.length.Load(); n >= 0 {
		return turnOf(int(n))
	}
	return turnOf(runtime.NumGoroutine())
}

// sampleRunQueue may take a whole turn, but only for one caller at a time.
func sampleRunQueue(period time.Duration, gauge *engine.Gauge) {
	q := &runQueue
	if turnOf(runtime.NumGoroutine()) < period {
		q.lastWait.Store(0)
	} else if start := engine.Uptime(); q.joined.CompareAndSwap(0, int64(start)) {
		q.length.Store(-1)
		q.length.Store(int64(gauge.Runnable()))
		runtime.Gosched()
		q.lastWait.Store(int64(engine.Uptime() - start))
		q.joined.Store(0)
	}
}

// graceNeeded is 0 unless this process might stall for a good part of pace.
func graceNeeded(pace, period time.Duration) time.Duration {
	wait := time.Duration(runQueue.lastWait.Load())
	if joined := runQueue.joined.Load(); joined != 0 {
		wait = max(wait, engine.Uptime()-time.Duration(joined))
	}
	if wait < max(period/2, minStarvation) {
		return 0
	}
	if longestTurn() >= pace/4 {
		// If the load goes on rising, a second notice may not get out.
		return min(turnsOfGrace*turnOf(runtime.NumGoroutine()), maxGrace)
	}
	return 0
}

// announceGrace tells the peer when this side needs more grace, or none any more.
func (p *pulse) announceGrace(need time.Duration) {
	if need > p.grace || need == 0 && p.grace > 0 {
		p.grace = need
		p.c.line.tell(wire.Frame{Kind: wire.Starved, Size: uint64(need.Milliseconds())})
	}
}

// standInForWriters gets a tick's frames out on sockets that goroutines write, as
// TLS ones. Of all the goroutines that a tick wakes, only the last runs before
// the rest of the run queue, so one does the work of all. If a write blocks, the
// next tick starts another.
func standInForWriters() {
	for c := range watched {
		if standIn := c.caps.StandIn; standIn != nil {
			standIn()
		}
	}
}
