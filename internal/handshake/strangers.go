package handshake

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/fifo"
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
	link  fifo.Link[Seat]
}

// strangers picks the socket to evict.
type strangers struct {
	mu         sync.Mutex
	line       fifo.List[Seat] // the longest stalled first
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
	who.since, who.prod = time.Now(), prod
	who.link.Leave()
	s.line.Push(&who.link, who)
}

// answered ends the wait: the listener's own work does not count against the dialler.
func (who *Seat) answered() {
	if who == nil {
		return
	}
	s := who.among
	s.mu.Lock()
	defer s.mu.Unlock()
	if who.link.Leave() {
		s.lastAnswer = time.Now()
		s.usual += (s.lastAnswer.Sub(who.since) - s.usual) / usualSteps
	}
}

func (who *Seat) leave() {
	if who == nil {
		return
	}
	who.among.mu.Lock()
	defer who.among.mu.Unlock()
	who.link.Leave()
}

// evictOne reports whether any socket was past its grace.
func (s *strangers) evictOne() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	grace := minGrace
	if time.Since(s.lastAnswer) < minGrace {
		grace = min(max(gracePerUsualStep*s.usual, minGrace), maxGrace)
	}
	for who := range s.line.All {
		if time.Since(who.since) < grace {
			break
		}
		if who.link.Leave(); who.prod == nil {
			who.evict(errEvicted)
			return true
		}
		who.prod()
	}
	return false
}
