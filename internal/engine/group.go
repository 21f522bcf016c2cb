package engine

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/rdma"
)

const pollBatch = 64

// A request ID is a member's index, its generation and the member's own number.
const (
	indexShift      = 48
	generationShift = 32
)

// Group is one completion queue, its channel, and the goroutines that wait on it.
type Group struct {
	mode     Mode
	cq       *rdma.CQ
	channel  *rdma.Channel
	reserved int         // guarded by the poller's lock
	stopped  atomic.Bool // closed or broken

	// activity grows when a poll of the software device moves bytes, which it
	// does without any completion for a peer's reads and writes.
	activity *atomic.Uint64

	pollMu     sync.Mutex
	queue      driver.CQ // cq's, which is polled directly until stopped is set
	batch      [pollBatch]driver.Completion
	members    []*Member
	vacant     []int
	generation uint16

	waiters
	spinner
	sleeper
	keeper
}

func newGroup(dev *rdma.Device, depth int, mode Mode) (*Group, error) {
	channel, err := dev.NewChannel()
	if err != nil {
		return nil, err
	}
	g := &Group{mode: mode, channel: channel, activity: new(atomic.Uint64)}
	g.briefly, g.betweenPauses = briefly(), max(briefly()/pausesPerSpin, minPauseGap)
	if g.cq, err = dev.NewCQ(rdma.CQConfig{Depth: depth, Channel: channel}); err != nil {
		_ = channel.Close()
		return nil, err
	}
	g.queue = driver.Beneath[driver.CQ](g.cq)
	if err := g.openSleeper(); err != nil {
		_ = g.cq.Close()
		_ = channel.Close()
		return nil, err
	}
	if dev.Info().Software {
		g.activity = soft.Activity(channel.FD())
	}
	g.startKeeper(dev.Info().Software)
	return g, nil
}

func (g *Group) close() {
	g.stopped.Store(true)
	_ = g.gate.Close()
	g.stopKeeper()
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	_ = g.cq.Close()
	_ = g.channel.Close()
}

// CQ is the completion queue to give the member's queue pairs.
func (g *Group) CQ() *rdma.CQ { return g.cq }

func (g *Group) add(m *Member) {
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	index := len(g.members)
	if n := len(g.vacant); n > 0 {
		index, g.vacant = g.vacant[n-1], g.vacant[:n-1]
	} else {
		g.members = append(g.members, nil)
	}
	g.generation++
	m.tag = uint64(index)<<indexShift | uint64(g.generation)<<generationShift
	g.members[index] = m
}

func (g *Group) remove(m *Member) {
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	index := int(m.tag >> indexShift)
	g.members[index] = nil
	g.vacant = append(g.vacant, index)
}

// Drain hands out at least every completion that is in the queue now.
func (g *Group) Drain() {
	// The software device can move bytes in a poll that completes nothing.
	const emptyPolls = 16
	left, empty := g.cq.Depth(), 0
	for left > 0 && empty < emptyPolls {
		n := g.poll()
		if left -= n; n == 0 {
			empty++
		}
	}
}

// TryDrain is Drain, unless another goroutine has stalled in the middle of a poll.
func (g *Group) TryDrain() bool {
	const longPoll = 100 * time.Microsecond // a waiter that spins lets go sooner
	for start := Uptime(); !g.pollMu.TryLock(); {
		if Uptime()-start > longPoll {
			return false
		}
	}
	g.pollMu.Unlock()
	g.Drain()
	return true
}

func (g *Group) poll() int {
	g.pollMu.Lock()
	n := g.dispatch()
	g.pollMu.Unlock()
	return n
}

func (g *Group) tryPoll() int {
	if !g.pollMu.TryLock() {
		return 0
	}
	n := g.dispatch()
	g.pollMu.Unlock()
	return n
}

// dispatch polls once and gives each member its run of completions.
func (g *Group) dispatch() int {
	if g.stopped.Load() {
		return 0
	}
	n, err := g.queue.Poll(g.batch[:])
	for cs := g.batch[:n]; len(cs) > 0; {
		owner, run := cs[0].ID>>generationShift, 1
		for run < len(cs) && cs[run].ID>>generationShift == owner {
			run++
		}
		if index := int(cs[0].ID >> indexShift); index < len(g.members) {
			if m := g.members[index]; m != nil && m.tag>>generationShift == owner {
				m.handler.Complete(cs[:run])
			}
		}
		cs = cs[run:]
	}
	if err != nil {
		g.breakLocked(err)
	}
	return n
}

// Failure is the error of a completion whose status is not Success.
func Failure(c *driver.Completion) error {
	return &rdma.CompletionError{Status: rdma.Status(c.Status), QPN: c.QPN, VendorError: c.VendorError}
}

// Break stops the queue and tells every member why.
func (g *Group) Break(err error) {
	g.pollMu.Lock()
	defer g.pollMu.Unlock()
	g.breakLocked(err)
}

func (g *Group) breakLocked(err error) {
	if g.stopped.Swap(true) {
		return
	}
	g.interrupt()
	err = fmt.Errorf("the completion queue failed: %w", err)
	for _, m := range g.members {
		if m != nil {
			m.handler.Broken(err)
		}
	}
}
