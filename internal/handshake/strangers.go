package handshake

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

// When places or descriptors have run out, a socket that has had its grace for the next
// step gives way to a newcomer. A burst slows every honest dialler, so the grace is
// a multiple of what the others are taking.
const (
	minGrace, maxGrace = time.Second, 5 * time.Second
	gracePerUsualStep  = 4
	usualSteps         = 16 // that the average remembers
)

var errEvicted = errors.New("the peer stalled while the listener was out of handshake places or descriptors, so it gave way to a newcomer")

// Seat is a handshake's place at a listener. While it waits for the dialler it may be
// evicted. A nil Seat never is.
type Seat struct {
	among *strangers
	evict context.CancelCauseFunc

	// These are under the lock of strangers.
	since time.Time
	prod  func()
	entry *list.Element // nil if it is not in line
}

// strangers picks the socket to evict.
type strangers struct {
	mu         sync.Mutex
	line       list.List // of *Seat, the longest stalled first
	usual      time.Duration
	lastAnswer time.Time
}

// await begins a wait for the dialler. If prod is set, it is called in place of an eviction.
func (who *Seat) await(prod func()) {
	if who == nil {
		return
	}
	s := who.among
	s.mu.Lock()
	defer s.mu.Unlock()
	s.remove(who)
	who.since, who.prod, who.entry = time.Now(), prod, s.line.PushBack(who)
}

// answered ends the wait: the listener's own work does not count against the dialler.
func (who *Seat) answered() {
	if who == nil {
		return
	}
	s := who.among
	s.mu.Lock()
	defer s.mu.Unlock()
	if who.entry != nil {
		s.lastAnswer = time.Now()
		s.usual += (s.lastAnswer.Sub(who.since) - s.usual) / usualSteps
		s.remove(who)
	}
}

func (who *Seat) leave() {
	if who == nil {
		return
	}
	who.among.mu.Lock()
	defer who.among.mu.Unlock()
	who.among.remove(who)
}

func (s *strangers) remove(who *Seat) {
	if who.entry != nil {
		s.line.Remove(who.entry)
		who.entry = nil
	}
}

// evictOne reports whether any socket was past its grace.
func (s *strangers) evictOne() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	grace := minGrace
	if time.Since(s.lastAnswer) < minGrace {
		grace = min(max(gracePerUsualStep*s.usual, minGrace), maxGrace)
	}
	for s.line.Len() > 0 {
		who, _ := s.line.Front().Value.(*Seat)
		if time.Since(who.since) < grace {
			break
		}
		if s.remove(who); who.prod == nil {
			who.evict(errEvicted)
			return true
		}
		who.prod()
	}
	return false
}
