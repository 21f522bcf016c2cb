package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A receiver that has no memory for a large message pulls its bytes into the
// caller's. The sender keeps the message until it hears that it was taken, so a
// pull can be given up and begun again with nothing lost and nothing stored.

// pulling is the receiver's side. It concerns the Ask at the head of the backlog.
type pulling struct {
	begun   uint64 // Pull frames sent
	rest    []byte // the caller's, still to be filled
	takesIt bool   // rest ends with the message
	caller  requestList
}

// supplying is the sender's side.
type supplying struct {
	heard   uint64   // Pull frames received
	message *request // the one that was last pulled, until it is granted
	left    int
	toEnd   bool
}

// errPullBroken means that the message is gone, and the receiver must look again.
var errPullBroken = errors.New("the message was withdrawn")

func (c *Conn) isPulling() bool { return c.pulling.caller.first != nil }

// pull fills p, which is not empty, from offset in the first message, and takes the
// message if that is the end of it. It lets go of the lock meanwhile.
func (c *Conn) pull(ctx context.Context, p []byte, offset int) error {
	head, r := *c.backlog.At(0), c.newRequest(driver.OpSend)
	defer c.recycle(r)
	c.askToPull(head.id, offset, offset+len(p))
	c.pulling.rest, c.pulling.takesIt = p, offset+len(p) == head.size
	c.pump()
	err := c.waitIn(ctx, &c.pulling.caller, r)
	if r.stage == finished {
		return r.err
	}
	c.pulling.rest = nil
	c.askToPull(head.id, 0, 0)
	return err
}

func (c *Conn) askToPull(id uint64, from, to int) {
	c.pulling.begun++
	c.tell(wire.Frame{Kind: wire.Pull, ID: id, Size: uint64(from), End: uint64(to)})
}

func (c *Conn) pieceArrived(f *wire.Frame) error {
	p := &c.pulling
	switch {
	case f.ID >= p.begun:
		return errors.New("it sent a piece that was not pulled")
	case f.ID != p.begun-1 || !c.isPulling():
		return nil // of a pull that was given up
	case len(f.Data) > len(p.rest):
		return errors.New("it sent more than was pulled")
	}
	if !guard.Copy(p.rest, f.Data) {
		c.endPull(mem.ErrGone)
		c.askToPull(c.backlog.At(0).id, 0, 0)
		return nil
	}
	c.counters.BytesCopied += uint64(len(f.Data))
	if p.rest = p.rest[len(f.Data):]; len(p.rest) > 0 {
		return nil
	}
	c.endPull(nil)
	if p.takesIt {
		c.received(c.answerAsk(0, wire.Taken))
	}
	return nil
}

// endPull wakes the caller of pull, if there is one.
func (c *Conn) endPull(err error) {
	if r := c.pulling.caller.first; r != nil {
		r.stage, r.err, c.pulling.rest = finished, err, nil
		c.call(&c.pulling.caller)
	}
}

func (c *Conn) pullArrived(f *wire.Frame) error {
	i := c.findAsk(f.ID)
	if i < 0 {
		return fmt.Errorf("it pulled message %d, which was not asked for", f.ID)
	}
	r := c.asks.At(i).request
	if earlier := c.supplying.message; earlier != nil {
		c.stopSupplying(earlier)
	}
	c.supplying.heard++
	if r == nil {
		return nil // our Abort crossed it
	}
	if f.Size > f.End || f.End > uint64(r.size) {
		return fmt.Errorf("it pulled bytes that message %d does not have", f.ID)
	}
	r.seek(int(f.Size))
	s := &c.supplying
	s.message, s.left, s.toEnd = r, int(f.End-f.Size), f.End == uint64(r.size)
	return nil
}

func (c *Conn) postPieces() {
	for s := &c.supplying; s.left > 0 && c.canSend(1, wire.FrameSize, credit.Chunk); {
		n := min(s.left, wire.FrameSize-wire.Piece.DataOffset())
		if !s.message.tryCopyOut(c.frameData(wire.Piece, n)) {
			c.withdraw(s.message, mem.ErrGone)
			c.postControl()
			return
		}
		c.sendFrame(&wire.Frame{Kind: wire.Piece, ID: s.heard - 1}, n)
		c.counters.BytesCopied += uint64(n)
		s.left -= n
	}
}

// mayBeTaken reports whether the peer has been sent the end of r, which then cannot be withdrawn.
func (c *Conn) mayBeTaken(r *request) bool {
	s := &c.supplying
	return s.message == r && s.toEnd && s.left == 0
}

func (c *Conn) stopSupplying(r *request) {
	if c.supplying.message == r {
		c.supplying = supplying{heard: c.supplying.heard}
		r.seek(0)
	}
}

// keepOwnCopy lets SendBytes return while the peer may still pull the message again.
// It reports false if the caller's memory has gone.
func (r *request) keepOwnCopy() bool {
	if len(r.holds) > 0 || len(r.sources) == 0 {
		return true
	}
	theirs := r.sources[0]
	r.sources[0] = make([]byte, len(theirs))
	return guard.Copy(r.sources[0], theirs)
}
