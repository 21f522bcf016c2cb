package rpc

import (
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
)

const (
	// The application does not say when it frees memory, so it is looked for this often.
	memoryRetry = 10 * time.Millisecond
	// A line that has stood still this long is stalled. A client that has kept its
	// request waiting as long may then lose the memory for it.
	stallTime = time.Second
)

// requestBudget hands out the runtime's memory for requests. When there is none,
// connections take turns. Its lock is taken after a connection's.
type requestBudget struct {
	heap  *mem.Allocator
	share int // what the requests may take together; a lone one may take more
	wake  chan struct{}

	mu      sync.Mutex
	used    int
	holders fifo.List[claimant]
	excused *claimant // held the most at a stall, and is no longer counted in the share
	line    fifo.List[claimant]
	serving bool          // a goroutine serves the line
	moved   time.Duration // when the line was formed, or memory last changed hands
}

// claimant is a connection's standing with a requestBudget.
type claimant struct {
	sc      *serverConn
	budget  *requestBudget
	waiting fifo.List[job] // under the connection's lock

	held          int
	line, holding fifo.Link[claimant]
}

// take returns memory for a request, if there is room and it is c's turn.
func (c *claimant) take(n int, called bool) (store, bool) {
	b := c.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if used := b.counted(); !called && b.line.Front() != nil || used > 0 && used+n > b.share {
		return store{}, false
	}
	region, err := b.heap.AllocInternal(n)
	if err != nil {
		return store{}, false
	}
	if c.held == 0 {
		b.holders.Push(&c.holding, c)
	}
	c.held += n
	b.used += n
	if called {
		c.line.Leave()
		b.line.Push(&c.line, c)
		b.moved = now()
	}
	return inRegion(region), true
}

func (c *claimant) give(s *store) {
	b, n := c.budget, s.counted()
	s.free()
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
	if c.held -= n; c.held == 0 {
		if c.holding.Leave(); b.excused == c {
			b.excused = nil
		}
	}
	if b.serving {
		b.moved = now()
		poke(b.wake)
	}
}

func (c *claimant) joinLine() {
	b := c.budget
	b.mu.Lock()
	defer b.mu.Unlock()
	if c.line.In() == nil {
		b.line.Push(&c.line, c)
	}
	if !b.serving {
		b.serving, b.moved = true, now()
		go b.serve()
	}
}

func (c *claimant) leaveLine() {
	c.budget.mu.Lock()
	defer c.budget.mu.Unlock()
	if c.line.Leave() {
		poke(c.budget.wake)
	}
}

func (b *requestBudget) counted() int {
	if b.excused != nil {
		return b.used - b.excused.held
	}
	return b.used
}

// shortage is what the line is waiting for.
type shortage struct {
	ours  bool          // requests hold memory, which they will give back
	since time.Duration // when the line last moved
}

// serve runs for as long as there is a line.
func (b *requestBudget) serve() {
	retry := time.NewTimer(memoryRetry)
	defer retry.Stop()
	for unstalled := now(); ; {
		b.mu.Lock()
		first, s := b.line.Front(), shortage{b.used > 0, b.moved}
		if b.serving = first != nil; !b.serving {
			b.mu.Unlock()
			return
		}
		stalled := now()-s.since >= stallTime
		// The first in line holds up the rest only while that will get it its memory.
		passable := stalled || b.counted() == 0
		b.mu.Unlock()

		if first.sc.feed(first, s) || passable && b.feedAny(s) {
			continue
		}
		if stalled && now()-unstalled >= stallTime/4 {
			b.unstall()
			unstalled = now()
			continue
		}
		retry.Reset(memoryRetry)
		select {
		case <-b.wake:
		case <-retry.C:
		}
	}
}

// feedAny gives each in line a try, and reports whether any had use of it.
func (b *requestBudget) feedAny(s shortage) (fed bool) {
	b.mu.Lock()
	line := slices.Collect(b.line.All)
	b.mu.Unlock()
	for _, c := range line {
		fed = c.sc.feed(c, s) || fed
	}
	return fed
}

// unstall takes back the memory that waits for stalled clients, and stops counting
// that of the largest holder, whose handlers may be long polls.
func (b *requestBudget) unstall() {
	b.mu.Lock()
	holders := slices.Collect(b.holders.All)
	b.mu.Unlock()
	for _, c := range holders {
		c.sc.reclaim(c)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if now()-b.moved < stallTime {
		return
	}
	for c := range b.holders.All {
		if b.excused == nil || c.held > b.excused.held {
			b.excused = c
		}
	}
}
