package handshake

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

// Stage is how far a dialler has got.
type Stage uint8

const (
	accepted Stage = iota
	// Greeted follows a valid hello.
	Greeted
	// Offered follows the offer of a transport. From then on a socket is not evicted.
	Offered
)

// When places or descriptors have run out, a socket that has had this long for
// its next step gives way to a newcomer.
const (
	helloGrace = 100 * time.Millisecond
	offerGrace = time.Second // it takes a round trip, and the dialler's queue pairs
)

var errEvicted = errors.New("the peer stalled while the listener was out of handshake places or descriptors, so it gave way to a newcomer")

// stranger is a socket that may be evicted.
type stranger struct {
	evict context.CancelCauseFunc

	// These are under the lock of strangers.
	stage Stage
	since time.Time
	entry *list.Element // nil if it is in no list
}

// strangers picks the socket to evict.
type strangers struct {
	mu sync.Mutex
	at [Offered]list.List // of *stranger, oldest first
}

func (s *strangers) move(who *stranger, to Stage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.remove(who); to < Offered {
		who.stage, who.since, who.entry = to, time.Now(), s.at[to].PushBack(who)
	}
}

func (s *strangers) forget(who *stranger) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(who)
}

func (s *strangers) remove(who *stranger) {
	if who.entry != nil {
		s.at[who.stage].Remove(who.entry)
		who.entry = nil
	}
}

// evictOne reports whether any socket was past its grace. Silent ones go first.
func (s *strangers) evictOne() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for stage, grace := range [Offered]time.Duration{accepted: helloGrace, Greeted: offerGrace} {
		oldest := s.at[stage].Front()
		if oldest == nil {
			continue
		}
		if who, _ := oldest.Value.(*stranger); time.Since(who.since) >= grace {
			s.remove(who)
			who.evict(errEvicted)
			return true
		}
	}
	return false
}
