package conn

import (
	"context"
	"io"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Recv returns the next message in a region that the caller frees.
func (c *Conn) Recv(ctx context.Context) (mem.Local, error) {
	if err := ctx.Err(); err != nil {
		return mem.Local{}, err
	}
	c.mu.Lock()
	for {
		err := c.awaitMessage(ctx)
		if err == nil && c.inbox.Len() == 0 {
			if err = c.takeOne(c.env.Heap); err == nil {
				c.pump() // it may have been an Ask, whose Grant is now due
				continue
			}
		}
		if err == nil && c.inbox.At(0).onLoan {
			err = c.moveToHeap(c.inbox.At(0))
		}
		var region mem.Local
		if err == nil {
			region = c.inbox.Pop().region
			c.received(region.Len())
		}
		c.leaveRecv()
		if err == nil {
			region.Adopt()
		}
		return region, err
	}
}

// moveToHeap takes over a message that the reserve had made room for.
func (c *Conn) moveToHeap(m *message) error {
	region, err := c.env.Heap.AllocInternal(m.region.Len())
	if err != nil {
		return err
	}
	c.counters.BytesCopied += uint64(copy(region.Bytes(), m.region.Bytes()))
	m.region, region, m.onLoan = region, m.region, false
	return region.Free()
}

// RecvInto copies the next message to p. If that is too small, it returns the
// size and leaves the message.
func (c *Conn) RecvInto(ctx context.Context, p []byte) (size int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	c.mu.Lock()
	for err == nil {
		if err = c.awaitMessage(ctx); err != nil {
			break
		}
		switch size = c.nextSize(); {
		case size > len(p):
			c.leaveRecv()
			return size, io.ErrShortBuffer
		case c.inbox.Len() > 0:
			region := c.inbox.Pop().region
			c.counters.BytesCopied += uint64(size)
			c.received(size)
			c.leaveRecv()
			copy(p, region.Bytes())
			return size, region.Free()
		case c.backlog.At(0).kind != wire.Ask:
			c.copyFromSlots(p[:size])
			c.received(size)
			c.leaveRecv()
			return size, nil
		}
		// The caller brought memory of its own, so a full heap must not stop it. The
		// reserve lends for one message at a time, since the inbox is empty.
		if err = c.takeOne(c.env.Heap); err != nil {
			err = c.takeOne(c.env.reserve)
		}
		c.pump()
	}
	c.leaveRecv()
	return 0, err
}

func (c *Conn) nextSize() int {
	if c.inbox.Len() > 0 {
		return c.inbox.At(0).region.Len()
	}
	return c.backlog.At(0).size
}

// awaitMessage returns nil, with the lock held, once the connection is receivable.
func (c *Conn) awaitMessage(ctx context.Context) (err error) {
	var r *request
	for err == nil {
		if c.askedToLeave {
			err = ErrClosed
		} else if c.receivable() {
			break
		} else if c.state == ended {
			err = c.cause
		} else {
			if r == nil {
				if r, c.idleReceiver = c.idleReceiver, nil; r == nil {
					r = c.newRequest(driver.OpSend)
				}
			}
			if c.consuming = false; len(c.spare) >= repostBatch && c.state < ending {
				c.repost()
			}
			c.pump()
			err = c.waitIn(ctx, &c.receivers, r)
		}
	}
	if c.idleReceiver == nil {
		c.idleReceiver = r
	} else if r != nil {
		c.recycle(r)
	}
	return err
}

func (c *Conn) received(size int) {
	c.account.Consume(size)
	c.counters.Recvs++
	c.counters.BytesReceived += uint64(size)
}

// leaveRecv passes the turn to the next receiver, and unlocks.
func (c *Conn) leaveRecv() {
	if c.consuming = c.backlog.Len() > slotsKept; c.consuming {
		c.catchUpIn(blockedPeerDelay)
	}
	if c.holdsMessages() {
		c.deliver()
	}
	if c.pump(); c.state == ended {
		c.releaseIfDrained()
	}
	c.unlock()
}
