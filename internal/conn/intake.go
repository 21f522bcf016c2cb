package conn

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// A few frames may stay in their slots, where RecvInto takes them with one copy.
	slotsKept = 7

	blockedPeerDelay = time.Millisecond
	memoryRetryDelay = 10 * time.Millisecond
)

// inbound is the messages that the application has not received. They pass in
// order from the backlog, where they still occupy slots, to the inbox, where
// they have memory of their own.
type inbound struct {
	spare       []uint8 // slots that are done with and not yet posted again
	slotsPosted bool
	receives    [2 * repostBatch]driver.RecvRequest // being posted
	receiveSGEs [2 * repostBatch]driver.SGE

	backlog  fifo.Queue[heldFrame]
	whole    int // messages in the backlog whose every frame has arrived
	missing  int // bytes still to come of the one after them
	asksHeld int
	// consuming says that a receiver is working through the backlog, which is
	// quicker if the messages are not moved first.
	consuming    bool
	nextAskHeard uint64

	inbox        fifo.Queue[message]
	filling      fifo.Queue[filling]
	partsPosted  int
	spareHolds   []*mem.Use // for filling
	pulling      pulling
	receivers    requestList
	idleReceiver *request // spares a lone receiver the cache of requests
	askedToLeave bool     // by Close: what is unread is dropped
}

// heldFrame is a frame of the order of messages that is still in its slot.
type heldFrame struct {
	data   []byte
	size   int // of the whole message; in a Pack, of the first that is left
	packed int // how many are left
	id     uint64
	kind   wire.Kind
	slot   uint8
}

// message is an entry of the inbox.
type message struct {
	region  mem.Local
	id      uint64
	pending bool // its bytes are still arriving
}

var errTookControlSlots = errors.New("its messages took the slots that are kept for control")

func (c *Conn) backlogIsFull() bool { return c.backlog.Len() == credit.Slots-int(credit.Message) }

func (c *Conn) messageArrived(f *wire.Frame, slot uint8) error {
	if c.backlogIsFull() {
		return errTookControlSlots
	}
	if f.Kind == wire.Pack {
		return c.packArrived(f.Data, slot)
	}
	held := heldFrame{data: f.Data, size: len(f.Data), kind: f.Kind, slot: slot}
	if f.Kind == wire.More {
		if len(f.Data) == 0 || len(f.Data) > c.missing {
			return errors.New("it continued a message past its end")
		}
		if c.missing -= len(f.Data); c.missing == 0 {
			c.awaitedSince = 0
		}
	} else if err := c.beginMessage(f, &held); err != nil {
		return err
	}
	c.backlog.Push(held)
	if c.missing == 0 {
		c.whole++
	}
	return nil
}

func (c *Conn) packArrived(data wire.Packed, slot uint8) error {
	held := heldFrame{data: data, kind: wire.Pack, slot: slot}
	for held.packed == 0 || len(data) > 0 {
		m, rest, ok := data.Next()
		if !ok {
			return errors.New("its Pack is empty or cut short")
		}
		if err := c.admitArrival(uint64(len(m))); err != nil {
			return err
		}
		if held.packed++; held.packed == 1 {
			held.size = len(m)
		}
		data = rest
	}
	c.backlog.Push(held)
	c.whole += held.packed
	return nil
}

// admitArrival checks that the peer may begin a message of this size now.
func (c *Conn) admitArrival(size uint64) error {
	switch {
	case c.missing > 0 || c.peerClosed:
		return errors.New("it began a message inside another, or after its Close")
	case size > uint64(c.maxMessageSize):
		return fmt.Errorf("it began a message of %d bytes", size)
	}
	return c.account.Arrive(int(size))
}

func (c *Conn) beginMessage(f *wire.Frame, held *heldFrame) error {
	size := max(f.Size, uint64(len(f.Data)))
	if f.Kind == wire.Ask {
		if err := wire.Parts(f.Data).Check(f.Size); err != nil {
			return err
		}
		size = f.Size
	}
	if f.Kind == wire.Begin && (size > wire.MaxEager || size != f.Size) {
		return fmt.Errorf("it began a message of %d bytes", size)
	}
	if err := c.admitArrival(size); err != nil {
		return err
	}
	held.size = int(size)
	if f.Kind == wire.Ask {
		held.id = c.nextAskHeard
		c.nextAskHeard++
		c.asksHeld++
	} else {
		c.missing = held.size - len(f.Data)
	}
	return nil
}

func (c *Conn) holdsMessages() bool { return c.whole > 0 || c.inbox.Len() > 0 }

// deliver moves messages on, and wakes a receiver if there is one for it.
func (c *Conn) deliver() {
	if c.askedToLeave {
		c.dropBacklog()
		return
	}
	if c.asksHeld > 0 {
		c.takeIn()
	}
	if c.receivers.first != nil && c.receivable() {
		c.call(&c.receivers) // it delivers again when it has taken its message
	} else if c.backlog.Len() > slotsKept && !c.consuming {
		c.takeIn()
	}
}

// receivable reports whether a Recv would return at once with a message, or
// with the news that there is no memory for one.
func (c *Conn) receivable() bool {
	if c.inbox.Len() > 0 {
		return !c.inbox.At(0).pending
	}
	return c.whole > 0 && !c.isPulling() && (c.state < ending || c.backlog.At(0).kind != wire.Ask)
}

// takeIn frees slots by giving their messages memory, strictly in order, so
// that a later message never takes the memory that an earlier one needs.
func (c *Conn) takeIn() {
	for c.whole > 0 && c.state < ending && !c.isPulling() && (c.asksHeld > 0 || c.backlog.Len() > slotsKept) {
		head := c.backlog.At(0)
		if head.kind == wire.Ask && !c.canGrant(head) {
			return
		}
		if c.takeOne() != nil {
			c.catchUpIn(memoryRetryDelay)
			return
		}
	}
}

// takeOne moves the backlog's first message to the inbox.
func (c *Conn) takeOne() error {
	head := c.backlog.At(0)
	region, err := c.env.Heap.AllocInternal(head.size)
	if err != nil {
		return err
	}
	if head.kind == wire.Ask {
		c.grant(region)
	} else {
		c.copyFromSlots(region.Bytes())
		c.inbox.Push(message{region: region})
	}
	return nil
}

// copyFromSlots takes the backlog's first message, which is whole, eager and as long as dst.
func (c *Conn) copyFromSlots(dst []byte) {
	c.counters.BytesCopied += uint64(len(dst))
	c.whole--
	f := c.backlog.At(0)
	if f.kind == wire.Pack {
		m, rest, _ := wire.Packed(f.data).Next()
		copy(dst, m)
		if f.packed--; f.packed > 0 {
			m, _, _ = rest.Next()
			f.data, f.size = rest, len(m)
			return
		}
		dst = nil
	}
	for {
		dst = dst[copy(dst, f.data):]
		c.spare = append(c.spare, f.slot)
		if c.backlog.Drop(); len(dst) == 0 {
			return
		}
		f = c.backlog.At(0)
	}
}

// dropBacklog keeps messages that nobody will receive from holding up the peer's Close.
func (c *Conn) dropBacklog() {
	for c.whole > 0 && c.state < ending {
		if c.backlog.At(0).kind == wire.Ask {
			c.answerAsk(0, wire.Dropped)
			continue
		}
		c.whole -= max(c.backlog.At(0).packed, 1)
		c.spare = append(c.spare, c.backlog.Pop().slot)
		for c.backlog.Len() > 0 && c.backlog.At(0).kind == wire.More {
			c.spare = append(c.spare, c.backlog.Pop().slot)
		}
	}
}

// dropIncomplete keeps the messages up to the first that did not arrive whole.
// The device is done with all of them. It reports whether any was dropped.
func (c *Conn) dropIncomplete() bool {
	dropped := c.filling.Len() > 0 || c.asksHeld > 0 || c.missing > 0
	if gap := c.inbox.Index(func(m *message) bool { return m.pending }); gap >= 0 {
		for c.inbox.Len() > gap {
			_ = c.inbox.Remove(gap).region.Free()
		}
		c.whole = 0
	}
	before := 0
	for i := 0; i < c.backlog.Len() && c.backlog.At(i).kind != wire.Ask; i++ {
		if f := c.backlog.At(i); f.kind != wire.More {
			before += max(f.packed, 1)
		}
	}
	for i := range c.filling.Len() {
		c.endPartsHold(c.filling.At(i).hold)
	}
	c.whole, c.asksHeld, c.filling = min(c.whole, before), 0, fifo.Queue[filling]{}
	return dropped
}

// dropUnread frees the messages of a connection that has ended.
func (c *Conn) dropUnread() {
	for c.inbox.Len() > 0 {
		_ = c.inbox.Pop().region.Free()
	}
	c.whole = 0
}
