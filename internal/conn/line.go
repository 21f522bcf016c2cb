package conn

import (
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// maxControlBacklog is more than a peer that keeps to the limits can cause.
	maxControlBacklog = 2*lease.MaxLive + 4*credit.WindowMessages
	// A peer that floods gets this many frames in a turn, or at the end this many in all.
	framesPerTurn, framesAtEnd = 256, 1 << 16

	blockedPeerDelay = time.Millisecond
)

// line is the frames in both directions, and the credit that they carry.
type line struct {
	c    *Conn
	rail rail.Rail
	caps *rail.Caps

	sent    credit.Outbound
	arrived credit.Inbound
	control fifo.Queue[wire.Frame] // these pass messages and transfers that wait

	pingDue   bool
	spoke     bool
	unflushed bool
	deaf      bool // the peer broke the protocol, so nothing more of its is believed

	scratch [rail.MinFrame]byte // where a body is put together
}

func (l *line) init(c *Conn, r rail.Rail) {
	l.c, l.rail, l.caps = c, r, r.Caps()
	l.control.Prepare()
}

// send reports false if the rail is full. No frame may pass a control frame.
func (l *line) send(kind wire.Kind, body []byte) bool {
	if !l.rail.Send(l.head(kind), body) {
		return false
	}
	l.noteFrame()
	return true
}

// head has the credit that is owed. noteFrame follows, if the rail takes it.
func (l *line) head(kind wire.Kind) uint64 { return wire.Head(kind, l.arrived.Owed()) }

func (l *line) noteFrame() {
	l.arrived.Paid()
	l.pingDue, l.spoke, l.unflushed = false, true, l.caps.Buffered
}

func (l *line) sendFrame(f *wire.Frame) bool { return l.send(f.Kind, f.AppendBody(l.scratch[:0])) }

func (l *line) post(op *rail.Op) rail.Outcome {
	l.unflushed = l.caps.Buffered
	return l.rail.Post(op)
}

// isClear reports whether other frames than control frames may be sent.
func (l *line) isClear() bool { return l.control.Len() == 0 && l.c.life.running() }

// tell queues a control frame.
func (l *line) tell(f wire.Frame) {
	if l.control.Len() == maxControlBacklog {
		l.breach(fmt.Errorf("it leaves %d answers unread", maxControlBacklog))
		return
	}
	l.control.Push(f)
}

func (l *line) hasWork() bool {
	return l.control.Len() > 0 || l.pingDue || l.arrived.Owed().Messages|l.arrived.Owed().Room != 0 && l.owesCredit()
}

func (l *line) owesCredit() bool { return l.arrived.UpdateDue() || l.arrived.PeerIsBlocked() }

func (l *line) postControl() {
	for l.control.Len() > 0 && l.c.life.running() && l.sendFrame(l.control.At(0)) {
		l.control.Drop()
	}
}

// returnCredit sends a heartbeat that is due, or credit that no other frame has carried.
func (l *line) returnCredit() {
	if l.pingDue || l.arrived.UpdateDue() {
		if l.isClear() {
			l.send(wire.Ping, nil)
		}
	} else if l.arrived.PeerIsBlocked() {
		l.c.catchUpIn(blockedPeerDelay)
	}
}

// ping has some frame go out soon.
func (l *line) ping() { l.pingDue = true }

// hasSpoken reports whether a frame went out since the last call.
func (l *line) hasSpoken() (spoke bool) {
	spoke, l.spoke = l.spoke, false
	return spoke
}

func (l *line) end() { l.control = fifo.Queue[wire.Frame]{} }

func (l *line) unblockPeer() { l.pingDue = l.pingDue || l.arrived.PeerIsBlocked() }

func (l *line) breach(err error) {
	l.deaf = true
	l.c.life.lose(rail.Breach(err))
}

// takeFrames acts on what has arrived. Messages that a receiver is working through stay in
// the rail, if it can keep them, since that saves a copy.
func (l *line) takeFrames() {
	mayLeave, limit := l.caps.Keeps && l.c.life.running(), framesAtEnd
	if mayLeave {
		limit = framesPerTurn
	}
	for n := 0; n < limit || !l.caps.Keeps; n++ {
		head, body, ok := l.rail.Peek()
		if !ok {
			return
		}
		if wire.KindOf(head) == wire.Message && !l.deaf {
			if l.c.in.giveToWaiter(head, body) {
				continue
			}
			if mayLeave && l.c.in.leavesToReceiver() {
				return
			}
		}
		l.take(head, body)
	}
}

// take acts on the frame that Peek returned.
func (l *line) take(head uint64, body []byte) {
	if !l.deaf {
		var f wire.Frame
		err := f.Decode(wire.KindOf(head), body)
		if err == nil {
			err = l.sent.Return(wire.ReturnsOf(head))
		}
		if err == nil {
			err = l.c.dispatch(&f)
		}
		if err != nil {
			l.breach(err)
		}
	}
	l.rail.Consume()
}

// dispatch gives a frame to the part that it concerns, and returns the peer's breach.
func (c *Conn) dispatch(f *wire.Frame) error {
	switch f.Kind {
	case wire.Message:
		return c.in.begin(uint64(len(f.Data)), f.Data)
	case wire.Begin:
		return c.in.begin(f.Size, f.Data)
	case wire.More:
		return c.in.moreArrived(f.Data)
	case wire.Drop:
		return c.in.dropArrived()
	case wire.Ask:
		return c.in.askArrived(f)
	case wire.Abort:
		c.in.abortArrived(f.ID)
	case wire.Supply:
		return c.in.supplyArrived()
	case wire.Piece:
		return c.in.pieceArrived(f.Data)
	case wire.Narrow:
		return c.in.narrowArrived()
	case wire.Grant:
		return c.out.grantArrived(f)
	case wire.Pull:
		return c.out.pullArrived(f)
	case wire.Widen:
		c.line.sent.Widen()
	case wire.Busy, wire.Receiving, wire.Starved:
		c.pulse.noticeArrived(f)
	case wire.Revoke:
		return c.borrower.RevokeArrived(f.ID)
	case wire.Released:
		if c.lender.ReleasedArrived(f.ID, f.Verdict) {
			c.pulse.noteWork()
		}
	case wire.AllocAsk:
		return c.allocs.AskArrived(f)
	case wire.AllocReply:
		return c.allocs.ReplyArrived(f)
	case wire.Close:
		return c.life.closeArrived()
	case wire.CloseAck:
		return c.life.ackArrived()
	default: // a Ping has done its work by arriving
	}
	return nil
}
