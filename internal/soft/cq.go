package soft

import (
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
)

// slots counts a work queue's entries. One is free again only when a
// completion for it, or for a later one, has been polled.
type slots struct {
	depth  int
	posted uint64
	freed  atomic.Uint64
}

func (s *slots) take() bool {
	if s.posted-s.freed.Load() >= uint64(s.depth) {
		return false
	}
	s.posted++
	return true
}

type entry struct {
	driver.Completion
	slots *slots
	frees uint64
}

type arming uint8

const (
	disarmed arming = iota
	armedSolicited
	armedAny
)

type completionQueue struct {
	device  *device
	channel *mailbox[driver.CQ]
	depth   int

	mu      sync.Mutex
	entries fifo.Queue[entry]
	arming  arming
	overran bool
}

var errOverrun = fmt.Errorf("the completion queue overran and lost entries; give it one for each slot of its queue pairs: %w", syscall.EOVERFLOW)

func (d *device) NewCQ(depth int, ch driver.Channel) (driver.CQ, error) {
	c, _ := ch.(*mailbox[driver.CQ])
	return &completionQueue{device: d, channel: c, depth: depth}, nil
}

func (cq *completionQueue) Depth() int { return cq.depth }

// add appends a completion that frees n of s, and reports whether there was room.
func (cq *completionQueue) add(c *driver.Completion, s *slots, n uint64, solicited bool) bool {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if !cq.overran && cq.entries.Len() == cq.depth {
		cq.overran = true
		cq.device.events.put(driver.Event{Type: driver.EventCQError, CQ: cq})
	}
	ok := !cq.overran
	if ok {
		cq.entries.Push(entry{*c, s, n})
	}
	if cq.arming == armedAny || cq.arming == armedSolicited && (solicited || !ok || c.Status != driver.Success) {
		cq.arming = disarmed
		cq.channel.put(cq)
	}
	return ok
}

func (cq *completionQueue) Poll(into []driver.Completion) (n int, err error) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	if cq.overran && cq.entries.Len() == 0 {
		return 0, errOverrun
	}
	for ; n < len(into) && cq.entries.Len() > 0; n++ {
		e := cq.entries.Pop()
		into[n] = e.Completion
		e.slots.freed.Add(e.frees)
	}
	return n, nil
}

// Arm needs a channel.
func (cq *completionQueue) Arm(solicitedOnly bool) error {
	want := armedAny
	if solicitedOnly {
		want = armedSolicited
	}
	cq.mu.Lock()
	cq.arming = max(cq.arming, want)
	cq.mu.Unlock()
	return nil
}

// erase drops the unpolled completions of a queue pair that is reset or closed, as a card does.
func (cq *completionQueue) erase(qpn uint32) {
	cq.mu.Lock()
	defer cq.mu.Unlock()
	cq.entries.RemoveAll(func(e *entry) bool {
		if e.QPN == qpn {
			e.slots.freed.Add(e.frees)
		}
		return e.QPN == qpn
	})
}

func (cq *completionQueue) Close() error {
	cq.device.events.withdraw(func(e *driver.Event) bool { return e.CQ == cq })
	if cq.channel != nil {
		cq.channel.withdraw(func(e *driver.CQ) bool { return *e == cq })
	}
	return nil
}
