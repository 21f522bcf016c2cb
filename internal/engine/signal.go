package engine

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// Where a signal's waiter is.
const (
	awake uint32 = iota
	parked
	asleep
	fired
)

// Signal is what one goroutine waits for. It lives in a preallocated slot, and
// is used again after Reset.
type Signal struct {
	// OneSided says that a device will answer with no help from the peer's
	// process, so a spinner has no reason to offer that its core.
	OneSided bool

	state atomic.Uint32
	wake  chan struct{}

	// Its place among the group's parked waiters.
	ticket uint64
	place  fifo.Link[Signal]
}

// Reset makes s ready for a wait. Its last Fire must have been called already.
func (s *Signal) Reset() {
	if s.wake == nil {
		s.wake = make(chan struct{}, 1)
	}
	s.state.Store(awake)
}

// Fired reports whether Fire was called since the last Reset.
func (s *Signal) Fired() bool { return s.state.Load() == fired }

// poke wakes a parked waiter, which looks for itself why.
func (s *Signal) poke() {
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

// Fire ends the wait on s, now or when it begins. It never blocks.
func (g *Group) Fire(s *Signal) {
	switch s.state.Swap(fired) {
	case parked:
		s.poke()
	case asleep:
		g.interrupt()
	}
}
