package conn

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// Slots are posted again when the peer is short of them, or when this many are
// spare and a receiver has nothing better to do.
const repostBatch = 8

func (c *Conn) frameArrived(slot uint8, n int) {
	c.heard = true
	var f wire.Frame
	err := f.Decode(c.ring.cell(int(slot), min(n, wire.FrameSize)))
	if err == nil {
		err = c.account.Receive(f.Returns)
	}
	if err == nil {
		if f.Kind.IsMessage() {
			err = c.messageArrived(&f, slot)
		} else {
			c.spare = append(c.spare, slot)
			err = c.controlArrived(&f)
		}
	}
	if err != nil {
		c.breach(err)
	}
}

func (c *Conn) controlArrived(f *wire.Frame) error {
	switch f.Kind {
	case wire.Grant:
		return c.grantArrived(f)
	case wire.Abort:
		c.abortArrived(f.ID)
	case wire.Chunk:
		return c.chunkArrived(f)
	case wire.Draining:
		c.revokeStall = 0
	case wire.Revoke:
		return c.revokeArrived(f.ID)
	case wire.Released:
		c.releasedArrived(f.ID)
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
	var (
		ws   [repostBatch * 2]rdma.RecvRequest
		sges [len(ws)]rdma.SGE
	)
	for slots := c.spare; len(slots) > 0; {
		n := min(len(slots), len(ws))
		for i, slot := range slots[:n] {
			sges[i] = c.ring.sge(int(slot)*wire.FrameSize, wire.FrameSize)
			ws[i] = rdma.RecvRequest{ID: c.member.ID(idMainRecv | uint32(slot)), SGEs: sges[i : i+1]}
		}
		if _, err := c.main.PostRecv(ws[:n]); err != nil {
			c.lose(err)
			break
		}
		slots = slots[n:]
	}
	if c.slotsPosted { // the peer starts out knowing of the first ones
		c.account.Reposted(len(c.spare))
	}
	c.spare, c.slotsPosted = c.spare[:0], true
}

// postSlots posts every slot for the first time.
func (c *Conn) postSlots() {
	c.spare = make([]uint8, credit.Slots)
	for i := range c.spare {
		c.spare[i] = uint8(i)
	}
	c.repost()
}
