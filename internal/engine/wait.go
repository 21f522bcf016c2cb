package engine

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// A waiter is stale once this many later waits have begun. Recent waiters are
// probably about to be answered, so the queue is never left unattended while
// one is parked. Stale ones, such as the readers of idle connections, are not
// worth a wake-up after every call on a busy one.
const staleAfter = 64

// waiters tracks who attends to the queue. At most one waiter spins and at most
// one sleeps on the channel; the others park behind them.
type waiters struct {
	visits   atomic.Uint64 // waits begun
	spinning atomic.Bool
	newest   atomic.Uint64 // the ticket of the last that is parked, or 0

	mu          sync.Mutex
	parked      fifo.List[Signal]
	sleeping    *Signal
	sleeperDone <-chan struct{} // of the sleeper's context, which the keeper watches for it
}

// Wait drives the queue until s is fired or ctx ends, and returns ctx's error.
func (g *Group) Wait(ctx context.Context, s *Signal) error {
	if s.Fired() {
		return nil
	}
	s.ticket = g.visits.Add(1)
	if !g.lazy.Load() {
		g.noteReturn()
	} else if !g.spinning.Load() && g.tryPoll() > 0 && s.Fired() {
		return nil // it never attended to the queue, so it has nothing to hand over
	}
	done := ctx.Done()
	for !s.Fired() && !ended(done) {
		if g.mode != Sleep && !g.outranked(s) && g.spinning.CompareAndSwap(false, true) {
			g.spin(s, done)
			g.spinning.Store(false)
			if s.Fired() {
				break
			}
		}
		g.rest(s, done)
	}
	if !g.lazy.Load() {
		g.noteDeparture()
	}
	g.handOver()
	if s.Fired() {
		return nil
	}
	return ctx.Err()
}

func ended(done <-chan struct{}) bool {
	if done == nil {
		return false
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func (g *Group) recent(ticket uint64) bool {
	return ticket != 0 && (g.mode == Busy || g.visits.Load()-ticket < staleAfter)
}

// outranked reports whether s should leave the queue to busier goroutines,
// which are quicker when they poll for themselves.
func (g *Group) outranked(s *Signal) bool {
	return g.lazy.Load() && !g.recent(s.ticket)
}

// rest sleeps on the channel if nobody else attends to the queue, and parks
// otherwise. It may return for no reason.
func (g *Group) rest(s *Signal, done <-chan struct{}) {
	outranked := g.outranked(s)
	g.mu.Lock()
	// Joining the list comes before the look at spinning, as a spinner clears
	// that before it looks at the list.
	g.link(s)
	if outranked || g.stopped.Load() || g.sleeping != nil || g.spinning.Load() {
		g.mu.Unlock()
		if outranked {
			g.handOver()
		}
		g.park(s, done)
		return
	}
	g.unlink(s)
	if g.mode == Busy {
		g.mu.Unlock()
		return
	}
	g.sleeping, g.sleeperDone = s, done
	g.mu.Unlock()

	g.sleep(s, done)

	g.mu.Lock()
	g.sleeping, g.sleeperDone = nil, nil
	if g.dormant {
		g.rouse()
	}
	g.mu.Unlock()
}

func (g *Group) park(s *Signal, done <-chan struct{}) {
	if s.state.CompareAndSwap(awake, parked) {
		if done == nil {
			<-s.wake
		} else {
			select {
			case <-s.wake:
			case <-done:
			}
		}
		s.state.CompareAndSwap(parked, awake)
	}
	g.mu.Lock()
	g.unlink(s)
	g.mu.Unlock()
}

// handOver finds the queue a new attendant, if it needs one.
func (g *Group) handOver() {
	if g.lazy.Load() && !g.recent(g.newest.Load()) {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch last := g.parked.Back(); {
	case g.attended():
	case last != nil && g.recent(last.ticket):
		last.poke()
	case !g.lazy.Load():
		g.rouse()
	}
}

func (g *Group) attended() bool { return g.sleeping != nil || g.spinning.Load() }

// link parks recent waiters at the end of the list, and stale ones at its start.
func (g *Group) link(s *Signal) {
	if g.recent(s.ticket) {
		g.parked.Push(&s.place, s)
	} else {
		g.parked.PushFront(&s.place, s)
	}
	g.newest.Store(g.parked.Back().ticket)
}

func (g *Group) unlink(s *Signal) {
	s.place.Leave()
	if last := g.parked.Back(); last != nil {
		g.newest.Store(last.ticket)
	} else {
		g.newest.Store(0)
	}
}
