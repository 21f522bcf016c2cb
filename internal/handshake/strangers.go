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

// When places or descriptors have run out, a socket that has had this long for its
// next step gives way to a newcomer. Much less would evict real diallers in a burst.
const grace = time.Second

var errEvicted = errors.New("the peer stalled while the listener was out of handshake places or descriptors, so it gave way to a newcomer")

// stranger is a socket that may be evicted.
type stranger struct {
	evict context.CancelCauseFunc

	// These are under the lock of strangers.
	since time.Time     // its last step
	entry *list.Element // nil if it is not in line
}

// strangers picks the socket to evict.
type strangers struct {
	mu   sync.Mutex
	line list.List // of *stranger, the longest stalled first
}

func (s *strangers) move(who *stranger, to Stage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.remove(who); to < Offered {
		who.since, who.entry = time.Now(), s.line.PushBack(who)
	}
}

func (s *strangers) forget(who *stranger) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(who)
}

func (s *strangers) remove(who *stranger) {
	if who.entry != nil {
		s.line.Remove(who.entry)
		who.entry = nil
	}
}

// evictOne reports whether any socket was past its grace.
func (s *strangers) evictOne() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	oldest := s.line.Front()
	if oldest == nil {
		return false
	}
	who, _ := oldest.Value.(*stranger)
	if time.Since(who.since) < grace {
		return false
	}
	s.remove(who)
	who.evict(errEvicted)
	return true
}
