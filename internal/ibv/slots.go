//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// slots counts the send queue of a DC initiator. The ibv_wr_* calls do report a
// full queue, but only after writing over the last request that was posted.
type slots struct {
	mu           sync.Mutex
	signaled     []bool // a ring, of the queue's depth
	taken, freed int
}

// take reserves slots for as many of reqs as fit.
func (s *slots) take(reqs []driver.SendRequest) int {
	s.mu.Lock()
	defer s.mu.Unlock()
	n := min(len(reqs), len(s.signaled)-(s.taken-s.freed))
	for i := range n {
		s.signaled[s.taken%len(s.signaled)] = reqs[i].Flags&driver.Signaled != 0
		s.taken++
	}
	return n
}

func (s *slots) giveBack(n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.taken -= n
}

// complete frees the slots up to the next signalled request. A failure may be
// any request's, so it frees only one.
func (s *slots) complete(failed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for last := false; !last && s.freed < s.taken; s.freed++ {
		last = failed || s.signaled[s.freed%len(s.signaled)]
	}
}

func (s *slots) reset() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.freed = s.taken
}

// counted is the send queues whose slots a CQ's completions free, by QP number.
type counted struct {
	inUse atomic.Bool // spares other CQs the lock

	mu     sync.Mutex
	queues map[uint32]*slots
}

func (c *counted) add(qpn uint32, s *slots) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.queues == nil {
		c.queues = make(map[uint32]*slots)
	}
	c.queues[qpn] = s
	c.inUse.Store(true)
}

func (c *counted) remove(qpn uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	delete(c.queues, qpn)
}

func (c *counted) note(completions []driver.Completion) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for i := range completions {
		if s := c.queues[completions[i].QPN]; s != nil {
			s.complete(completions[i].Status != driver.Success)
		}
	}
}
