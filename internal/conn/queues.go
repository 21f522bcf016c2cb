package conn

import (
	"context"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxQueuedTransfers is how many async reads and writes may wait for the send queue.
const maxQueuedTransfers = 1024

// outbound is everything that waits to be posted or to complete. Each kind of
// work has its own queue, so that a message without room delays no read, write
// or lease.
type outbound struct {
	live      []*request
	lastOrder uint64

	awaitingWindow requestList // messages, before admission
	awaitingQueue  requestList // async transfers, before admission
	placesPromised int         // to those admitted from awaitingQueue but not yet queued
	messages       requestList
	transfers      requestList
	control        fifo.Queue[wire.Frame]
	pingDue        bool
	pack           wire.Packed // messages that were sent, and wait for others to share their frame

	// Large messages, in the order that they pass through.
	asks     fifo.Queue[ask]
	nextAsk  uint64
	copying  requestList
	granted  fifo.Queue[ask]
	partsOut fifo.Queue[*request] // nil for an empty part or the probe

	supplying supplying
}

// requestList is a queue that a cancelled request can leave from anywhere.
type requestList struct {
	first, last *request
	len         int
}

func (l *requestList) push(r *request) {
	r.list, r.prev = l, l.last
	if l.last == nil {
		l.first = r
	} else {
		l.last.next = r
	}
	l.last = r
	l.len++
}

func (l *requestList) remove(r *request) {
	if r.prev == nil {
		l.first = r.next
	} else {
		r.prev.next = r.next
	}
	if r.next == nil {
		l.last = r.prev
	} else {
		r.next.prev = r.prev
	}
	r.list, r.prev, r.next = nil, nil, nil
	l.len--
}

// waitIn lets go of the lock until r is called from the list or ctx ends.
func (c *Conn) waitIn(ctx context.Context, list *requestList, r *request) error {
	list.push(r)
	c.unlock()
	err := c.member.Wait(ctx, &r.signal)
	c.mu.Lock()
	if r.list != nil {
		list.remove(r)
	}
	r.signal.Reset()
	return err
}

// call wakes the first request of a list.
func (c *Conn) call(list *requestList) {
	r := list.first
	list.remove(r)
	c.member.Fire(&r.signal)
}

func (c *Conn) callAll(list *requestList) {
	for list.first != nil {
		c.call(list)
	}
}

// admitMessage charges r to the window, waiting for room in its turn.
func (c *Conn) admitMessage(ctx context.Context, r *request) error {
	switch {
	case c.refusal != nil:
		return c.refusal
	case c.awaitingWindow.first == nil && c.account.CanAdmit():
		c.account.Admit(r.size)
		return nil
	}
	c.counters.Waits++
	err := c.waitIn(ctx, &c.awaitingWindow, r)
	if err == nil {
		err = c.refusal
	}
	if err != nil && r.stage == admitted {
		c.account.Refund(r.size)
		c.pump()
	}
	return err
}

func (c *Conn) queueHasRoom() bool { return c.transfers.len+c.placesPromised < maxQueuedTransfers }

// admitTransfer waits until an async read or write may be queued.
func (c *Conn) admitTransfer(ctx context.Context, r *request) error {
	if c.refusal != nil || c.awaitingQueue.first == nil && c.queueHasRoom() {
		return nil
	}
	c.counters.Waits++
	err := c.waitIn(ctx, &c.awaitingQueue, r)
	if r.stage == admitted {
		c.placesPromised--
	}
	return err
}

func (c *Conn) admitWaiting() {
	for r := c.awaitingWindow.first; r != nil && c.account.CanAdmit(); r = c.awaitingWindow.first {
		c.account.Admit(r.size)
		r.stage = admitted
		c.call(&c.awaitingWindow)
	}
	for r := c.awaitingQueue.first; r != nil && c.queueHasRoom(); r = c.awaitingQueue.first {
		c.placesPromised++
		r.stage = admitted
		c.call(&c.awaitingQueue)
	}
}

// segment is a run of local bytes, and for a read or write, where they belong.
type segment struct {
	addr, remoteAddr uint64
	len              int
	key, remoteKey   uint32
}

// cursor is a place in a request's segments.
type cursor struct{ segment, offset int }

// piece takes the bytes of one work request from the cursor: at most limit, in
// at most len(sges) elements. It returns how many of each it used.
func (r *request) piece(at *cursor, sges []driver.SGE, limit int) (count, bytes int) {
	for count < len(sges) && bytes < limit && at.segment < len(r.segments) {
		s := &r.segments[at.segment]
		n := min(s.len-at.offset, limit-bytes)
		sges[count].Addr, sges[count].Len, sges[count].Key = s.addr+uint64(at.offset), uint32(n), s.key
		count++
		bytes += n
		if at.offset += n; at.offset == s.len {
			*at = cursor{segment: at.segment + 1}
		}
	}
	return count, bytes
}
