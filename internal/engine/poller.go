// Package engine turns completion queues into waits.
//
// Queue pairs share a few completion queues, each kept by a Group. A goroutine
// that waits for a completion polls the queue itself, then sleeps on its
// completion channel in Go's epoll; the group's own goroutine serves the queue
// only while nobody waits.
package engine

import (
	"fmt"
	"net"
	"runtime"
	"slices"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/rdma"
)

// Mode says how much a waiter polls before it sleeps.
type Mode uint8

// The modes, in the order of package pollers.
const (
	Adaptive Mode = iota
	Sleep
	Busy
)

// A device's completion queues are small until they fill, and each new one is then
// four times the largest, up to grownDepth. mlx5 locks 64 bytes for each entry,
// after rounding one more than the depth up to a power of two.
const (
	firstDepth = 1<<10 - 1
	grownDepth = 1<<14 - 1
	maxDepth   = 1<<15 - 1
)

// One goroutine at a time polls a queue, so a large machine spreads its members
// over a queue for every few processors.
const processorsPerGroup = 4

var errClosed = fmt.Errorf("verbena: the poller is closed: %w", net.ErrClosed)

// Poller owns the completion queues of any number of devices.
type Poller struct {
	mode Mode

	mu     sync.Mutex
	groups map[*rdma.Device][]*Group
	closed bool
}

// New returns a poller with no queues.
func New(mode Mode) (*Poller, error) {
	if mode > Busy {
		return nil, fmt.Errorf("verbena: polling mode %d is unknown: use pollers.Adaptive, Sleep or Busy", mode)
	}
	return &Poller{mode: mode, groups: map[*rdma.Device][]*Group{}}, nil
}

// Join reserves depth entries in a completion queue of dev, adding a queue if
// all are full. The member must never have more requests than that posted.
func (p *Poller) Join(dev *rdma.Device, depth int, h Handler) (*Member, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil, errClosed
	}
	g := p.roomiest(dev, depth)
	if g == nil || len(p.groups[dev]) < runtime.GOMAXPROCS(0)/processorsPerGroup {
		if added, err := p.addGroup(dev, depth, g == nil); err == nil {
			g = added
		} else if g == nil {
			return nil, err
		}
	}
	g.reserved += depth
	m := &Member{Group: g, poller: p, device: dev, depth: depth, handler: h}
	g.add(m)
	return m, nil
}

// addGroup makes a group with room for depth, and a larger one if the others are full.
func (p *Poller) addGroup(dev *rdma.Device, depth int, full bool) (*Group, error) {
	limit := dev.Attr().MaxCQDepth
	if depth > limit {
		return nil, fmt.Errorf("verbena: %d requests do not fit in a completion queue of %s, which holds %d: lower the send and receive depths",
			depth, dev.Info().Name, limit)
	}
	least := max(min(firstDepth, limit), depth)
	size := least
	for _, g := range p.groups[dev] {
		if full && !g.stopped.Load() {
			size = max(size, min(4*g.cq.Depth()+3, grownDepth, limit))
		}
	}
	g, err := newGroup(dev, size, p.mode)
	if err != nil && size > least { // there may be locked memory for a small one
		g, err = newGroup(dev, least, p.mode)
	}
	if err == nil {
		p.groups[dev] = append(p.groups[dev], g)
	}
	return g, err
}

// roomiest returns the least loaded group with room, or nil.
func (p *Poller) roomiest(dev *rdma.Device, depth int) *Group {
	var best *Group
	for _, g := range p.groups[dev] {
		fits := g.reserved+depth <= min(g.cq.Depth(), maxDepth) && !g.stopped.Load()
		if fits && (best == nil || g.reserved < best.reserved) {
			best = g
		}
	}
	return best
}

// Close refuses new members. A queue goes when its last member leaves.
func (p *Poller) Close() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.closed = true
}

// Handler receives a member's completions.
type Handler interface {
	// Complete is called by whichever goroutine polled, one call at a time. It
	// must not block, wait on the group, or keep cs.
	Complete(cs []driver.Completion)
	// Broken reports that the completion queue failed and nothing more will arrive.
	Broken(err error)
}

// Member is one user's share of a Group.
type Member struct {
	*Group
	poller  *Poller
	device  *rdma.Device
	depth   int
	handler Handler
	tag     uint64
}

// ID returns the request ID that brings a completion back to this member, which
// finds its own number in the low 32 bits.
func (m *Member) ID(own uint32) uint64 { return m.tag | uint64(own) }

// Leave gives up the reservation. The member's queue pairs must be closed. Its
// handler is not called once Leave has returned.
func (m *Member) Leave() {
	m.remove(m)
	m.Drain() // what its queue pairs left behind still takes up room

	p := m.poller
	p.mu.Lock()
	m.reserved -= m.depth
	empty := m.reserved == 0
	if empty {
		p.groups[m.device] = slices.DeleteFunc(p.groups[m.device], func(g *Group) bool { return g == m.Group })
		if len(p.groups[m.device]) == 0 {
			delete(p.groups, m.device)
		}
	}
	p.mu.Unlock()
	if empty {
		m.close()
	}
}
