package conn

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Slots are posted again when the peer is short of them, or when this many are
// spare and a receiver has nothing better to do.
const repostBatch = 8

func (c *Conn) frameArrived(slot uint8, n int) (err error) {
	c.heard = true
	b := c.ring.cell(int(slot), min(n, wire.FrameSize))
	if n < wire.HeaderSize || wire.Kind(b[0]) != wire.Message {
		return c.decodeFrame(slot, b)
	}
	// A whole message, which is what latency is judged by, has nothing more to decode.
	_, returns := wire.Header(b)
	b = b[wire.HeaderSize:]
	if c.backlogIsFull() {
		return errTookControlSlots
	}
	if err = c.account.Receive(returns); err == nil {
		err = c.admitArrival(uint64(len(b)))
	}
	if err == nil {
		held := c.backlog.Add()
		held.data, held.size, held.kind, held.slot = b, len(b), wire.Message, slot
		c.whole++
	}
	return err
}

func (c *Conn) decodeFrame(slot uint8, b []byte) error {
	var f wire.Frame
	if err := f.Decode(b); err != nil {
		return err
	}
	if err := c.account.Receive(f.Returns); err != nil {
		return err
	}
	if f.Kind.IsMessage() {
		return c.messageArrived(&f, slot)
	}
	c.spare = append(c.spare, slot)
	return c.controlArrived(&f)
}

func (c *Conn) controlArrived(f *wire.Frame) error {
	switch f.Kind {
	case wire.Grant:
		return c.grantArrived(f)
	case wire.Abort:
		c.abortArrived(f.ID)
	case wire.Chunk:
		return c.chunkArrived(f)
	case wire.Pull:
		return c.pullArrived(f)
	case wire.Piece:
		return c.pieceArrived(f)
	case wire.Receiving:
		c.noticesHeard++
	case wire.Busy:
		c.stall = 0
	case wire.Revoke:
		return c.revokeArrived(f.ID)
	case wire.Released:
		c.releasedArrived(f.ID, f.Verdict)
	case wire.AllocAsk:
		return c.allocAskArrived(f)
	case wire.AllocReply:
		return c.allocReplyArrived(f)
	case wire.Close:
		return c.closeArrived()
	case wire.CloseAck:
		if !c.closeSent {
			return errors.New("it acknowledged a Close that was not sent")
		}
		c.closeAcked = true
	case wire.Probe:
		c.probeArrived()
	case wire.Starved:
		c.starvedArrived(f.Size)
	default: // a Ping has done its work by arriving
	}
	return nil
}

// breach ends the connection of a peer that broke the protocol, and believes
// nothing more that it sent.
func (c *Conn) breach(err error) {
	c.deaf = true
	c.lose(fmt.Errorf("it broke the protocol: %w", err))
}

// repost gives the spare slots back to the device.
func (c *Conn) repost() {
	for slots := c.spare; len(slots) > 0; {
		n := min(len(slots), len(c.receives))
		for i, slot := range slots[:n] {
			c.receiveSGEs[i] = c.ring.sge(int(slot)*wire.FrameSize, wire.FrameSize)
			c.receives[i].ID = c.member.ID(idMainRecv | uint32(slot))
		}
		c.postReceives(c.main.direct, n)
		slots = slots[n:]
	}
	if c.slotsPosted { // the peer starts out knowing of the first ones
		c.account.Reposted(len(c.spare))
	}
	c.spare, c.slotsPosted = c.spare[:0], true
}

// postReceives posts the first n of c.receives, each with its own SGE.
func (c *Conn) postReceives(qp driver.QP, n int) {
	if c.state >= ending {
		return
	}
	for i := range n {
		c.receives[i].SGEs = c.receiveSGEs[i : i+1]
	}
	if _, err := qp.PostRecv(c.receives[:n]); err != nil {
		c.postFailed("post receive", err)
	}
}

// postSlots posts every slot for the first time.
func (c *Conn) postSlots() {
	c.trust(c.ring.key)
	c.spare = make([]uint8, credit.Slots)
	for i := range c.spare {
		c.spare[i] = uint8(i)
	}
	c.repost()
}
