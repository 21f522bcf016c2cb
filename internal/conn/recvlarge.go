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
	parts int // receives still posted; 0 if it comes in chunks
}

func (c *Conn) canGrant(f *heldFrame) bool {
	return c.filling.Len() < wire.MaxParts && c.partsPosted+wire.Parts(f.data).Len() <= wire.MaxParts
}

// grant answers the Ask at the head of the backlog. The region is nobody's
// until it leaves the inbox, so the posted receives need no hold on it.
func (c *Conn) grant(region mem.Local) {
	f := c.backlog.At(0)
	parts, verdict := wire.Parts(f.data), wire.Direct
	key, err := c.keyOf(region)
	if err != nil || parts.Len() == 0 {
		parts, verdict = nil, wire.Copy
	}
	addr := region.Addr()
	for i := range parts.Len() {
		c.postBulkRecv(idBulkRecv, driver.SGE{Addr: addr, Len: uint32(parts.At(i)), Key: key})
		addr += uint64(parts.At(i))
	}
	c.partsPosted += parts.Len()
	c.inbox.Push(message{region: region, id: f.id, pending: true})
	c.filling.Push(filling{id: f.id, bytes: region.Bytes(), parts: parts.Len()})
	c.answerAsk(0, verdict)
}

func (c *Conn) keyOf(region mem.Local) (uint32, error) {
	u := &c.keyHold
	if err := u.Begin(region, true); err != nil {
		return 0, err
	}
	defer u.End()
	return u.Key(c.device.domain)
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
