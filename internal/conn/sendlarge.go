package conn

import (
	"context"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxSGE keeps a card's work requests, and so its queues, small.
const maxSGE = 12

// ask is a large message from its Ask frame until its parts are posted.
type ask struct {
	id      uint64
	parts   int
	request *request // nil once aborted
}

// prepareParts readies a large message for the bulk queue pair: from where it
// is if the device can reach that, or else from a copy, whose size it returns.
// If neither can be pinned, it leaves no segments, and the message goes in chunks.
// It reports false if the memory has gone.
func (c *Conn) prepareParts(r *request) (copied int, ok bool) {
	if len(r.segments) > 0 && c.findKeys(r) && c.listParts(r, nil) <= wire.MaxParts {
		return 0, true
	}
	r.segments = r.segments[:0]
	region, err := c.env.Heap.AllocInternal(r.size)
	if err != nil {
		return 0, true
	}
	u, err := c.hold(context.Background(), r, region, true)
	_ = region.Free() // the hold keeps it until the request ends
	if err != nil {
		return 0, true
	}
	key, err := u.Key(c.device.domain)
	if err == nil && r.size <= wire.MaxParts*c.sq.maxPart {
		if !r.tryCopyOut(u.Bytes()) {
			return 0, false
		}
		clear(r.sources)
		r.sources, r.source = append(r.sources[:0], u.Bytes()), cursor{}
		r.segments = append(r.segments, segment{addr: region.Addr(), len: r.size, key: key})
		return r.size, true
	}
	u.End()
	r.holds = r.holds[:len(r.holds)-1]
	return 0, true
}

// findKeys registers a message's regions. Empty ones have a hold but no segment.
func (c *Conn) findKeys(r *request) bool {
	i := 0
	for _, u := range r.holds {
		if len(u.Bytes()) == 0 {
			continue
		}
		key, err := u.Key(c.device.domain)
		if err != nil {
			return false
		}
		r.segments[i].key = key
		i++
	}
	return true
}

// listParts counts the message's parts, and appends their lengths to list if there is one.
func (c *Conn) listParts(r *request, list wire.Parts) (parts int) {
	var sges [maxSGE]driver.SGE
	for at := (cursor{}); at.segment < len(r.segments); parts++ {
		_, n := r.piece(&at, sges[:c.sq.maxSGE], c.sq.maxPart)
		if list != nil {
			list = list.Append(n)
		}
	}
	return parts
}

// postAsk gives a large message its place in the order of messages.
func (c *Conn) postAsk(r *request) bool {
	parts := c.listParts(r, nil)
	if !c.canSend(1, wire.Ask.DataOffset()+4*parts, credit.Message) {
		return false
	}
	c.messages.remove(r)
	r.stage, r.askID = asked, c.nextAsk
	c.nextAsk++
	c.asks.Push(ask{id: r.askID, parts: parts, request: r})
	c.listParts(r, c.frameData(wire.Ask, 4*parts)[:0])
	c.sendFrame(&wire.Frame{Kind: wire.Ask, Size: uint64(r.size)}, 4*parts)
	return true
}

func (c *Conn) findAsk(id uint64) int { return c.asks.Index(func(a *ask) bool { return a.id == id }) }

// abortAsk withdraws a large message, none of which the device is reading.
func (c *Conn) abortAsk(r *request) {
	if r.stage == asked {
		c.asks.At(c.findAsk(r.askID)).request = nil
		c.stopSupplying(r)
	}
	c.tell(wire.Frame{Kind: wire.Abort, ID: r.askID})
}

func (c *Conn) grantArrived(f *wire.Frame) error {
	i := c.findAsk(f.ID)
	if i < 0 {
		return fmt.Errorf("it granted message %d, which was not asked for", f.ID)
	}
	a := *c.asks.At(i)
	if f.Verdict == wire.Direct && a.parts == 0 || f.Verdict == wire.Taken && (a.request == nil || !c.mayBeTaken(a.request)) {
		return fmt.Errorf("its answer %d does not suit message %d", f.Verdict, f.ID)
	}
	c.asks.Remove(i)
	r := a.request
	if r != nil {
		c.stopSupplying(r)
	}
	switch {
	case f.Verdict == wire.Direct:
		if c.granted.Len() == wire.MaxParts {
			return fmt.Errorf("it granted more than %d messages at once", wire.MaxParts)
		}
		// Posted receives cannot be recalled, so an aborted message uses them up
		// with empty parts.
		if r != nil && !r.sourcesRemain() {
			a.request = nil
			c.finish(r, mem.ErrGone)
		} else if r != nil {
			r.stage, r.posted = committed, a.parts
		}
		c.granted.Push(a)
	case r == nil:
	case f.Verdict == wire.Taken:
		c.finish(r, nil)
	case f.Verdict == wire.Dropped:
		c.finish(r, errPeerClosed)
	default:
		r.stage = copying
		c.copying.push(r)
	}
	return nil
}

func (c *Conn) postParts() {
	for c.granted.Len() > 0 && c.partsOut.Len() < bulkSendDepth && c.state < ending {
		a, count := c.granted.At(0), 0
		if r := a.request; r != nil {
			count, _ = r.piece(&r.cursor, c.sq.sges[:c.sq.maxSGE], c.sq.maxPart)
		}
		c.postPart(a.request, count)
		if a.parts--; a.parts == 0 {
			c.granted.Pop()
		}
	}
}

// postPart sends the first count of the send queue's own SGEs.
func (c *Conn) postPart(r *request, count int) {
	c.partsOut.Push(r)
	c.sq.one[0] = driver.SendRequest{ID: c.member.ID(idBulkSend), Op: driver.OpSend, Flags: driver.Signaled, SGEs: c.sq.sges[:count]}
	c.post(c.bulk.direct, c.sq.one[:])
}

func (c *Conn) partSent() {
	if r := c.partsOut.Pop(); r != nil {
		if r.posted--; r.posted == 0 {
			c.finish(r, nil)
		}
	}
}

// postChunks sends messages that one side could not pin, a frame at a time.
func (c *Conn) postChunks() {
	for r := c.copying.first; r != nil && c.canSend(1, wire.FrameSize, credit.Chunk); r = c.copying.first {
		n := min(r.size-r.cursor.offset, wire.FrameSize-wire.Chunk.DataOffset())
		if !r.tryCopyOut(c.frameData(wire.Chunk, n)) {
			c.withdraw(r, mem.ErrGone)
			c.postControl()
			continue
		}
		c.sendFrame(&wire.Frame{Kind: wire.Chunk, ID: r.askID}, n)
		c.counters.BytesCopied += uint64(n)
		if r.cursor.offset += n; r.cursor.offset == r.size && c.state < ending {
			c.finish(r, nil)
		}
	}
}
