package conn

import (
	"context"
	"fmt"
	"runtime/debug"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/mr"
)

// maxStagedEager is the largest message that fits in the staging cells that
// are certain to come free.
const maxStagedEager = (stagingCells-controlCells-maxQuietStaged+1)*wire.MaxPayload - 4

const (
	maxPacked = 512
	packDelay = 200 * time.Microsecond
)

// Send sends the regions as one message. They are the caller's again when it
// returns, unless the error matches engine.ErrInFlight.
func (c *Conn) Send(ctx context.Context, src []mr.LocalMemoryRegion) error {
	if sent, err := c.sendRegionAtOnce(ctx, src); sent || err != nil {
		return err
	}
	r, _, err := c.submitRegions(ctx, src, false)
	if err == nil {
		_, err = c.await(ctx, r)
	}
	return err
}

// SendAsync is Send that returns once the message has its place in the window.
func (c *Conn) SendAsync(ctx context.Context, src []mr.LocalMemoryRegion) *engine.Future {
	sent, err := c.sendRegionAtOnce(ctx, src)
	if sent {
		return engine.Resolved(src[0].Len(), nil)
	}
	var f *engine.Future
	if err == nil {
		_, f, err = c.submitRegions(ctx, src, true)
	}
	if err != nil {
		return engine.Resolved(0, err)
	}
	return f
}

// SendBytes sends p as one message, and never keeps it.
func (c *Conn) SendBytes(ctx context.Context, p []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if len(p) <= wire.MaxPayload {
		c.mu.Lock()
		if place, ok := c.placeAtOnce(len(p)); ok {
			return c.sendAtOnce(copy(place, p))
		}
		c.unlock()
	}
	r := c.newRequest(driver.OpSend)
	r.sources, r.size, r.mayFault = append(r.sources, p), len(p), true
	if _, err := c.submitMessage(ctx, r, false); err != nil {
		return err
	}
	_, err := c.await(ctx, r)
	return err
}

// AwaitRoom waits until the window has room. A lone sender's next message, of any
// size, then does not wait for the peer's application.
func (c *Conn) AwaitRoom(ctx context.Context) error {
	r := c.newRequest(driver.OpSend)
	defer c.recycle(r)
	c.mu.Lock()
	defer c.unlock()
	err := c.admitMessage(ctx, r)
	if err == nil {
		c.account.Refund(r.size)
	}
	return err
}

// placeAtOnce returns where to put a message of one frame that can go out with no request.
//
// When the peer has fallen behind, small messages share a frame. Room for that
// frame is checked when it is begun, and stays, because it is posted before
// anything else is: by the next pump, at the latest after packDelay.
func (c *Conn) placeAtOnce(size int) (place []byte, ok bool) {
	if c.state != open || size > c.maxMessageSize || c.failNext || !c.account.CanAdmit() ||
		c.awaitingWindow.first != nil || c.messages.first != nil || c.transfers.first != nil {
		return nil, false
	}
	if len(c.pack) > 0 && (size > maxPacked || len(c.pack)+wire.PackOverhead+size > wire.MaxPayload) {
		c.postPack()
	}
	if len(c.pack) == 0 {
		if size > maxPacked || !c.account.RunningLow() {
			if !c.canSend(1, wire.HeaderSize+size, credit.Message) {
				return nil, false
			}
			return c.ring.cell(c.cellFor(wire.HeaderSize+size), wire.HeaderSize+size)[wire.HeaderSize:], true
		}
		if !c.canSend(1, wire.FrameSize, credit.Message) {
			return nil, false
		}
		if c.pack == nil {
			c.pack = make(wire.Packed, 0, wire.MaxPayload)
		}
		c.catchUpIn(packDelay)
	}
	c.pack, place = c.pack.Grow(size)
	return place, true
}

func (c *Conn) postPack() {
	c.sendFrame(&wire.Frame{Kind: wire.Pack}, copy(c.frameData(wire.Pack, len(c.pack)), c.pack))
	c.pack = c.pack[:0]
}

// sendAtOnce commits the message that is in placeAtOnce's place, and unlocks.
func (c *Conn) sendAtOnce(size int) error {
	c.account.Admit(size)
	if len(c.pack) == 0 {
		cell := c.cellFor(wire.HeaderSize + size)
		wire.PutHeader(c.ring.cell(cell, wire.HeaderSize), wire.Message, c.account.Send())
		c.postCell(cell, wire.HeaderSize+size)
	}
	c.counters.Sends++
	c.counters.BytesSent += uint64(size)
	c.counters.BytesCopied += uint64(size)
	err := c.refusal
	c.unlock()
	return err
}

func (c *Conn) sendRegionAtOnce(ctx context.Context, src []mr.LocalMemoryRegion) (sent bool, err error) {
	if err := ctx.Err(); err != nil || len(src) != 1 || src[0].Len() > wire.MaxPayload {
		return false, err
	}
	size := src[0].Len()
	c.mu.Lock()
	if place, ok := c.placeAtOnce(size); ok {
		if _, err := mem.Local(src[0]).CopyTo(place); err == nil {
			err = c.sendAtOnce(size)
			return err == nil, err
		}
		// The slow path reports whatever is wrong with the region.
		c.pack = c.pack[:max(len(c.pack)-wire.PackOverhead-size, 0)]
	}
	c.unlock()
	return false, nil
}

func (c *Conn) submitRegions(ctx context.Context, src []mr.LocalMemoryRegion, async bool) (*request, *engine.Future, error) {
	r := c.newRequest(driver.OpSend)
	for _, region := range src {
		u, err := c.hold(ctx, r, mem.Local(region), false)
		if err != nil {
			return nil, nil, c.refuse(r, err)
		}
		if region.Len() > 0 {
			r.segments = append(r.segments, segment{addr: mem.Local(region).Addr(), len: region.Len()})
			r.sources = append(r.sources, u.Bytes())
			r.size += region.Len()
		}
	}
	f, err := c.submitMessage(ctx, r, async)
	return r, f, err
}

// submitMessage waits for the window and queues r. After an error, r is gone.
func (c *Conn) submitMessage(ctx context.Context, r *request, async bool) (*engine.Future, error) {
	if r.size > c.maxMessageSize {
		return nil, c.refuse(r, fmt.Errorf("%w: it has %d bytes and this connection allows %d; split it, or raise Config.MaxMessageSize at both ends",
			ErrMessageTooLarge, r.size, c.maxMessageSize))
	}
	c.mu.Lock()
	err := c.admitMessage(ctx, r)
	if err == nil && !c.isEager(r.size) {
		// Registering or copying may take long. It comes after admission so that
		// blocked senders hold no memory of ours.
		c.mu.Unlock()
		copied, ok := c.prepareParts(r)
		c.mu.Lock()
		c.counters.BytesCopied += uint64(copied)
		if err = c.refusal; !ok {
			err = mem.ErrGone
		}
		if err != nil {
			c.account.Refund(r.size)
		}
	}
	if err != nil {
		c.unlock()
		return nil, c.refuse(r, err)
	}
	f := c.enqueue(r, &c.messages, async)
	c.unlock()
	return f, nil
}

func (c *Conn) isEager(size int) bool {
	if c.sq.inline >= wire.FrameSize {
		return size <= wire.MaxEager
	}
	return size <= maxStagedEager
}

// postMessages sends queued messages in order, each after the transfers that
// were queued before it.
func (c *Conn) postMessages() {
	for r := c.messages.first; r != nil; r = c.messages.first {
		if t := c.transfers.first; t != nil && t.order < r.order {
			return
		}
		if c.isEager(r.size) {
			if !c.postEager(r) {
				return
			}
		} else if !c.postAsk(r) {
			return
		}
	}
}

// postEager posts all of a message's frames or none, so that a message is
// never left half sent.
func (c *Conn) postEager(r *request) bool {
	f, frames := wire.Frame{Kind: wire.Message}, 1
	if r.size > wire.MaxPayload {
		f = wire.Frame{Kind: wire.Begin, Size: uint64(r.size)}
		frames = (r.size + wire.Begin.DataOffset() - wire.HeaderSize + wire.MaxPayload - 1) / wire.MaxPayload
	}
	if !c.canSend(frames, min(wire.HeaderSize+r.size, wire.FrameSize), credit.Message) {
		return false
	}
	switch sent := c.postFrames(r, f, frames); sent {
	case frames:
	case 0:
		c.withdraw(r, mem.ErrGone)
		return true
	default: // the peer waits for the rest
		c.lose(mem.ErrGone)
	}
	c.messages.remove(r)
	r.stage = committed
	c.counters.BytesCopied += uint64(r.size)
	if c.state < ending && !r.doomed { // otherwise the teardown fails it
		c.finish(r, nil)
	}
	return true
}

// postFrames stops short if r's memory has gone.
func (c *Conn) postFrames(r *request, f wire.Frame, frames int) (sent int) {
	if r.mayFault {
		if frames > 1 && !r.sourcesRemain() {
			return 0
		}
		defer guard.Catch(debug.SetPanicOnFault(true))
	}
	for left := r.size; sent < frames; sent++ {
		n := min(left, wire.FrameSize-f.Kind.DataOffset())
		r.copyOut(c.frameData(f.Kind, n))
		c.sendFrame(&f, n)
		f, left = wire.Frame{Kind: wire.More}, left-n
	}
	return sent
}

// sourcesRemain reports false if a file of the message's has been truncated.
func (r *request) sourcesRemain() bool {
	if r.mayFault {
		for _, src := range r.sources {
			if !guard.Reaches(src) {
				return false
			}
		}
	}
	return true
}

// tryCopyOut is copyOut that reports false if the memory has gone.
func (r *request) tryCopyOut(dst []byte) (ok bool) {
	defer guard.Catch(debug.SetPanicOnFault(true))
	r.copyOut(dst)
	return true
}

// copyOut fills dst with the message's next bytes. It may fault.
func (r *request) copyOut(dst []byte) {
	for at := &r.source; len(dst) > 0; {
		src := r.sources[at.segment]
		n := copy(dst, src[at.offset:])
		dst = dst[n:]
		if at.offset += n; at.offset == len(src) {
			*at = cursor{segment: at.segment + 1}
		}
	}
}

// seek has copyOut go on from offset.
func (r *request) seek(offset int) {
	i := 0
	for ; i < len(r.sources) && offset >= len(r.sources[i]); i++ {
		offset -= len(r.sources[i])
	}
	r.source = cursor{i, offset}
}
