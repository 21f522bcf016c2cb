package conn

import (
	"cmp"
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/mr"
)

// SendBytes sends p as one message, and never keeps it.
func (c *Conn) SendBytes(ctx context.Context, p []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if len(p) <= c.out.quick {
		c.mu.Lock()
		if c.out.sendAtOnce(p) {
			return c.sent()
		}
		c.unlock()
	}
	r := c.requests.make(rail.Send)
	if len(p) > 0 {
		r.op.Segments, r.op.Size, r.op.MayFault = append(r.op.Segments, rail.Segment{Bytes: p}), len(p), true
	}
	_, err := r.submitMessage(ctx, false)
	if err == nil {
		_, err = r.await(ctx)
	}
	return err
}

// sent unlocks after sendAtOnce, in which the rail may have failed.
func (c *Conn) sent() error {
	err := c.life.refusal
	c.unlock()
	return err
}

// Send sends the regions as one message. They are the caller's again when it
// returns, unless the error matches engine.ErrInFlight.
func (c *Conn) Send(ctx context.Context, src []mr.LocalMemoryRegion) error {
	r, _, err := c.sendRegions(ctx, src, false)
	if r != nil && err == nil {
		_, err = r.await(ctx)
	}
	return err
}

// SendAsync is Send that returns once the message has its place in the window.
func (c *Conn) SendAsync(ctx context.Context, src []mr.LocalMemoryRegion) *engine.Future {
	r, f, err := c.sendRegions(ctx, src, true)
	if r == nil && err == nil {
		return engine.Resolved(src[0].Len(), nil)
	}
	return asFuture(f, err)
}

// sendRegions returns no request for a message that went out at once.
func (c *Conn) sendRegions(ctx context.Context, src []mr.LocalMemoryRegion, async bool) (*request, *engine.Future, error) {
	if err := ctx.Err(); err != nil {
		return nil, nil, err
	}
	if body := c.line.scratch[:]; len(src) == 1 && src[0].Len() <= min(len(body), c.out.quick) {
		c.mu.Lock()
		if n, err := mem.Local(src[0]).CopyTo(body); err == nil && c.out.sendAtOnce(body[:n]) {
			return nil, nil, c.sent()
		}
		c.unlock() // hold says what is wrong with the region, if anything
	}
	r := c.requests.make(rail.Send)
	for i := range src {
		region := (*mem.Local)(&src[i])
		u, err := r.hold(ctx, region, false)
		if err == nil {
			err = r.addSegment(region, u, 0, 0)
		}
		if err != nil {
			return nil, nil, r.refuse(err)
		}
	}
	f, err := r.submitMessage(ctx, async)
	return r, f, err
}

// submitMessage waits for the window and queues r. After an error, r is gone.
func (r *request) submitMessage(ctx context.Context, async bool) (*engine.Future, error) {
	c, size := r.conn, r.op.Size
	if limit := c.terms.MaxMessageSize; size > limit {
		return nil, r.refuse(fmt.Errorf("%w: it has %d bytes and this connection allows %d; split it, or raise Config.MaxMessageSize at both ends",
			ErrMessageTooLarge, size, limit))
	}
	c.mu.Lock()
	err := c.out.admit(ctx, r)
	if err == nil && (size > c.caps.Eager || r.fromDMABuf && size > 0) {
		// Registering or copying may take long. It comes after admission so that
		// blocked senders hold no memory of ours.
		c.unlock()
		copied, failure := r.preparePayload()
		c.mu.Lock()
		c.counters.BytesCopied += uint64(copied)
		if err = cmp.Or(failure, c.life.refusal); err != nil {
			c.line.sent.Refund(size)
		}
	}
	var f *engine.Future
	if err == nil {
		r.watch.start(&c.env.Hooks)
		f = c.requests.enlist(r, async)
		c.transfers.addMessage(r)
	}
	c.pump()
	if c.unlock(); err != nil {
		return nil, r.refuse(err)
	}
	return f, nil
}

// AwaitRoom waits until the window has room. A lone sender's next message, of any
// size, then does not wait for the peer's application.
func (c *Conn) AwaitRoom(ctx context.Context) error {
	r := c.requests.make(rail.Send)
	defer c.requests.recycle(r)
	c.mu.Lock()
	defer c.unlock()
	err := c.out.admit(ctx, r)
	if err == nil {
		c.line.sent.Refund(0)
	}
	c.pump()
	return err
}

// Eager is the size up to which SendBytes makes no copy of its own, and costs no round trip.
func (c *Conn) Eager() int { return c.caps.Eager }

// SendSome sends as much of p as can go at once, in one message, unless that is under least bytes.
// It never keeps p, and leaves errors to the next Send. wide says that the peer offers its most room.
func (c *Conn) SendSome(p []byte, least int) (n int, wide bool) {
	c.mu.Lock()
	n, wide = min(len(p), c.caps.MaxFrame, c.terms.MaxMessageSize, c.line.sent.Vacant()), c.line.sent.IsWide()
	if n < least || !c.out.tryAtOnce(p[:n]) {
		n = 0
	}
	if c.sent() != nil {
		return 0, false
	}
	if n > 0 {
		c.group.Visit() // or else each return of credit would wake the keeper
	}
	return n, wide
}
