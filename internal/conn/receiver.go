package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A receiver that never has to wait lets the group know of it after this many messages.
const messagesPerVisit = 64

// receiver is the messages that the application has not received, and the calls that
// wait for them. A message goes from the rail straight to a caller's buffer if it can.
// Otherwise it joins the inbox.
type receiver struct {
	c       *Conn
	waiters requestList
	spare   *request // spares a lone receiver the cache of requests
	// consuming says that a message went straight to a caller since the last poll.
	consuming bool
	unvisited uint

	// The first of the inbox's messages are housed: they have memory of their own. The others
	// are in the store, or are large and still with the peer.
	inbox      fifo.Queue[message]
	housed     int
	store      store
	missing    []byte    // the rest of the last message, which was begun
	noMemory   bool      // so housing waits for retry
	collateral mem.Local // what counts against MaxMemory for a wide room
	discarding bool      // since Close
	claimed    bool      // a caller is copying the first message, without the mutex

	largeArrivals
}

// await returns the size of a message that it has copied to p, if that is not nil.
// Otherwise it returns -1, with an error or once the first of the inbox can be had.
func (in *receiver) await(ctx context.Context, p []byte) (int, error) {
	c := in.c
	for frames, glanced := 0, false; ; {
		switch {
		case in.discarding:
			return -1, ErrClosed
		case in.inbox.Len() > 0 && in.receivable():
			return -1, nil
		case c.life.state == ended && !in.claimed:
			return -1, c.life.cause
		case !c.life.running() || !c.line.caps.Keeps || frames == framesPerTurn:
		default:
			head, body, ok := c.line.rail.Peek()
			if ok {
				if in.takeDirect(head, body, p) {
					return len(body), nil
				}
				c.line.take(head, body)
				c.pump()
				frames++
				continue
			}
			if ready := c.line.caps.Ready; ready != nil && !glanced && in.inbox.Len() == 0 && in.waiters.Empty() {
				c.unlock()
				c.group.Glance(ready)
				c.mu.Lock()
				glanced, in.unvisited = true, 0
				continue
			}
		}
		if size, err := in.wait(ctx, p); size >= 0 || err != nil {
			return size, err
		}
		frames = 0
	}
}

func (in *receiver) wait(ctx context.Context, p []byte) (int, error) {
	c, r := in.c, in.spare
	if c.pump(); in.inbox.Len() > 0 && in.receivable() {
		return -1, nil
	}
	if in.spare = nil; r == nil {
		r = c.requests.make(rail.Send)
	}
	r.into, r.op.Size, in.consuming, in.unvisited = p, -1, false, 0
	err := in.waiters.wait(ctx, r)
	size := r.op.Size
	if r.into = nil; in.spare == nil {
		in.spare = r
	} else {
		c.requests.recycle(r)
	}
	if size >= 0 {
		return size, nil
	}
	return -1, err
}

// takeDirect copies the frame that Peek returned to p and consumes it, if it is the next message and fits.
// It leaves one that breaks a rule to line.take, which says which.
func (in *receiver) takeDirect(head uint64, body, p []byte) bool {
	c, size := in.c, len(body)
	l := &c.line
	if wire.KindOf(head) != wire.Message || size > len(p) || p == nil || in.inbox.Len() > 0 || l.deaf ||
		!in.mayBegin() || size > c.terms.MaxMessageSize || l.arrived.Check(size, size) != nil {
		return false
	}
	if size <= smallMessage {
		copy(p, body)
	} else if !guard.Copy(p, body) {
		return false
	}
	if wire.HasReturns(head) && l.sent.Return(wire.ReturnsOf(head)) != nil {
		return false
	}
	if l.arrived.Arrive(size, size); size > smallMessage {
		in.widen()
	}
	l.arrived.Vacate(size)
	in.received(size)
	c.counters.BytesCopied += uint64(size)
	in.consuming = true
	l.rail.Consume()
	return true
}

// giveToWaiter is takeDirect for the first call that waits.
func (in *receiver) giveToWaiter(head uint64, body []byte) bool {
	r := in.waiters.Front()
	if r == nil || !in.takeDirect(head, body, r.into) {
		return false
	}
	r.op.Size = len(body)
	in.waiters.call()
	return true
}

// leavesToReceiver reports whether a caller is likely to take the next message from the rail itself.
func (in *receiver) leavesToReceiver() bool {
	likely := in.consuming && in.waiters.Empty()
	in.consuming = false
	return likely
}

func (in *receiver) mayBegin() bool { return in.missing == nil && !in.c.life.peerClosed }

// admit checks that the peer may begin a message now, and books it.
func (in *receiver) admit(size uint64, unasked int) error {
	c := in.c
	switch {
	case !in.mayBegin():
		return errors.New("it began a message inside another, or after its Close")
	case size > uint64(c.terms.MaxMessageSize):
		return fmt.Errorf("it began a message of %d bytes", size)
	}
	if err := c.line.arrived.Check(int(size), unasked); err != nil {
		return err
	}
	if c.line.arrived.Arrive(int(size), unasked); unasked > smallMessage {
		in.widen()
	}
	return nil
}

func (in *receiver) received(size int) {
	c := in.c
	c.line.arrived.Consume(size)
	c.counters.Recvs++
	c.counters.BytesReceived += uint64(size)
}

// leave passes the turn to the next receiver, sends what the credit has made possible, and unlocks.
func (in *receiver) leave() {
	c := in.c
	if in.inbox.Len() > 0 || c.life.state != open || c.line.hasWork() || c.out.awaitsCredit() {
		c.pump()
	}
	in.unvisited++
	visit := in.unvisited%messagesPerVisit == 0
	if c.unlock(); visit {
		c.group.Visit()
	}
}

// discard drops what is unread, and all that arrives from now on.
func (in *receiver) discard() {
	in.discarding = true
	in.waiters.callAll()
	if !in.pulling.caller.Empty() {
		in.endPull(ErrClosed)
	}
}
