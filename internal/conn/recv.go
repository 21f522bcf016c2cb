package conn

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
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
			if err = c.takeOne(); err == nil {
				c.pump() // it may have been an Ask, whose Grant is now due
				continue
			}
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

// RecvInto copies the next message to p. If that is too small, it returns the
// size and leaves the message.
func (c *Conn) RecvInto(ctx context.Context, p []byte) (size int, err error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	c.mu.Lock()
	for taken := false; err == nil && !taken; {
		if err = c.awaitMessage(ctx); err != nil {
			break
		}
		switch size = c.nextSize(); {
		case size > len(p):
			c.leaveRecv()
			return size, io.ErrShortBuffer
		case size > wire.MaxPayload && !guard.Reaches(p[:size]):
			err = mem.ErrGone
		case c.inbox.Len() > 0:
			region := c.inbox.Pop().region
			c.counters.BytesCopied += uint64(size)
			c.received(size)
			c.leaveRecv()
			if !guard.Copy(p, region.Bytes()) {
				return 0, errors.Join(fmt.Errorf("verbena: a message was lost: %w", mem.ErrGone), region.Free())
			}
			return size, region.Free()
		case c.backlog.At(0).kind != wire.Ask:
			c.copyFromSlots(p[:size])
			c.received(size)
			taken = true
		default:
			taken, err = c.fetch(ctx, p[:size], 0)
		}
	}
	if c.leaveRecv(); err != nil {
		return 0, err
	}
	return size, nil
}

// RecvPart fills p from offset in the next message, and takes the message if that
// is the end of it. It is for a lone receiver that knows the message to be larger
// than wire.MaxEager, and has no room for all of it.
func (c *Conn) RecvPart(ctx context.Context, p []byte, offset int) (err error) {
	c.mu.Lock()
	defer c.leaveRecv()
	for filled := false; err == nil && !filled; {
		switch err = c.awaitMessage(ctx); {
		case err != nil:
		case c.nextSize() < max(offset+len(p), wire.MaxEager+1):
			err = errors.New("verbena: the peer withdrew a message that was partly received")
		case c.inbox.Len() == 0:
			filled, err = c.fetch(ctx, p, offset)
		default:
			region := c.inbox.At(0).region
			c.counters.BytesCopied += uint64(copy(p, region.Bytes()[offset:]))
			if filled = true; offset+len(p) == region.Len() {
				c.inbox.Drop()
				c.received(region.Len())
				err = region.Free()
			}
		}
	}
	return err
}

// fetch grants the Ask at the head of the backlog if there is memory for that, and
// otherwise pulls. It reports whether p is filled.
func (c *Conn) fetch(ctx context.Context, p []byte, offset int) (filled bool, err error) {
	if c.takeOne() == nil {
		c.pump()
		return false, nil
	}
	if err = c.pull(ctx, p, offset); errors.Is(err, errPullBroken) {
		return false, nil
	}
	return err == nil, err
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
