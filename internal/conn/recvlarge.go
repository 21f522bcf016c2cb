package conn

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// filling is a large message that has been granted and is not yet whole.
type filling struct {
	id    uint64
	bytes []byte
	got   int
	hold  *mem.Use // keeps the key of the posted receives valid
	parts int      // receives still posted; 0 if it comes in chunks
}

func (c *Conn) canGrant(f *heldFrame) bool {
	return c.filling.Len() < wire.MaxParts && c.partsPosted+wire.Parts(f.data).Len() <= wire.MaxParts
}

// grant answers the Ask at the head of the backlog.
func (c *Conn) grant(region mem.Local) {
	f := c.backlog.At(0)
	parts, verdict := wire.Parts(f.data), wire.Direct
	var hold *mem.Use
	var key uint32
	if parts.Len() > 0 {
		hold, key = c.holdForParts(region)
	}
	if hold == nil {
		parts, verdict = nil, wire.Copy
	}
	addr := region.Addr()
	for i := range parts.Len() {
		c.postBulkRecv(idBulkRecv, driver.SGE{Addr: addr, Len: uint32(parts.At(i)), Key: key})
		addr += uint64(parts.At(i))
	}
	c.partsPosted += parts.Len()
	c.inbox.Push(message{region: region, id: f.id, pending: true})
	c.filling.Push(filling{id: f.id, bytes: region.Bytes(), hold: hold, parts: parts.Len()})
	c.answerAsk(0, verdict)
}

// holdForParts gives nil if the region cannot be pinned.
func (c *Conn) holdForParts(region mem.Local) (u *mem.Use, key uint32) {
	if n := len(c.spareHolds); n > 0 {
		u, c.spareHolds = c.spareHolds[n-1], c.spareHolds[:n-1]
	} else {
		u = new(mem.Use)
	}
	err := u.Begin(region, true)
	if err == nil {
		key, err = u.Key(c.device.domain)
	}
	if err != nil {
		c.endPartsHold(u)
		return nil, 0
	}
	return u, key
}

func (c *Conn) endPartsHold(u *mem.Use) {
	if u != nil {
		u.End()
		c.spareHolds = append(c.spareHolds, u)
	}
}

func (c *Conn) postBulkRecv(id uint32, into driver.SGE) {
	c.receives[0].ID, c.receiveSGEs[0] = c.member.ID(id), into
	c.postReceives(c.bulk.direct, 1)
}

func (c *Conn) partArrived(n int) {
	c.heard = true
	c.partsPosted--
	i := c.filling.Index(func(f *filling) bool { return f.parts > 0 })
	f := c.filling.At(i)
	f.got += n
	if f.parts--; f.parts == 0 {
		c.endFilling(i)
	}
}

func (c *Conn) findChunked(id uint64) int {
	return c.filling.Index(func(f *filling) bool { return f.id == id && f.parts == 0 })
}

func (c *Conn) chunkArrived(chunk *wire.Frame) error {
	i := c.findChunked(chunk.ID)
	if i < 0 || len(chunk.Data) > len(c.filling.At(i).bytes)-c.filling.At(i).got {
		return fmt.Errorf("it sent a chunk for which message %d has no room", chunk.ID)
	}
	f := c.filling.At(i)
	f.got += copy(f.bytes[f.got:], chunk.Data)
	c.counters.BytesCopied += uint64(len(chunk.Data))
	if f.got == len(f.bytes) {
		c.endFilling(i)
	}
	return nil
}

// endFilling makes a message ready, or drops it if the sender stopped short.
// So no byte that the peer did not write, such as what another connection left
// in the region, ever reaches the application.
func (c *Conn) endFilling(i int) {
	f := c.filling.Remove(i)
	c.awaitedSince = 0
	c.endPartsHold(f.hold)
	at := c.inbox.Len() - 1
	for !c.inbox.At(at).pending || c.inbox.At(at).id != f.id {
		at--
	}
	if f.got == len(f.bytes) {
		c.inbox.At(at).pending = false
		return
	}
	_ = c.inbox.Remove(at).region.Free()
	c.account.Consume(len(f.bytes))
}

// abortArrived drops a message, unless its receives are posted: the sender uses those up.
func (c *Conn) abortArrived(id uint64) {
	if i := c.findChunked(id); i >= 0 {
		c.endFilling(i)
		return
	}
	if i := c.backlog.Index(func(f *heldFrame) bool { return f.kind == wire.Ask && f.id == id }); i >= 0 {
		c.account.Consume(c.answerAsk(i, wire.Dropped))
	}
}

// answerAsk is done with the Ask at i in the backlog, and returns its message's size.
func (c *Conn) answerAsk(i int, verdict wire.Verdict) int {
	if i == 0 {
		c.endPull(errPullBroken)
	}
	f := c.backlog.Remove(i)
	c.spare = append(c.spare, f.slot)
	c.whole--
	c.asksHeld--
	c.tell(wire.Frame{Kind: wire.Grant, ID: f.id, Verdict: verdict})
	return f.size
}
