package conn

import (
	"context"
	"runtime/debug"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// smallMessage is the size up to which a copy is too short to be worth guarding against
// faults, and a message that arrives is not worth memory of its own.
const smallMessage = 2 << 10

// sender is the messages that the peer does not have yet.
type sender struct {
	c     *Conn
	quick int // the largest that may go out with no request

	awaiting requestList // before admission to the window
	queue    requestList
	source   source // of the queue's first message, once it is begun
	active   bool   // bytes went unasked since the pulse last looked

	// Large messages, in the order that they pass through.
	asks      fifo.Queue[ask]
	nextAsk   uint64
	granted   fifo.Queue[ask]
	supplying supplying
}

func (s *sender) init(c *Conn) {
	s.c, s.quick = c, min(smallMessage, c.caps.MaxFrame, c.terms.MaxMessageSize)
}

// sendAtOnce sends a message of one frame, if it need wait for nothing.
func (s *sender) sendAtOnce(p []byte) bool {
	c, l := s.c, &s.c.line
	if s.awaitsCredit() || c.transfers.holdsMessages() || c.life.state != open || !l.sent.CanAdmit() ||
		!s.mayBegin(len(p)) || !l.rail.Send(l.head(wire.Message), p) {
		return false
	}
	l.noteFrame()
	s.noteBegun(len(p))
	l.sent.Admit(len(p))
	c.counters.Sends++
	c.counters.BytesSent += uint64(len(p))
	return true
}

// tryAtOnce is sendAtOnce for memory that may have gone.
func (s *sender) tryAtOnce(p []byte) (sent bool) {
	defer guard.Catch(debug.SetPanicOnFault(true))
	return guard.Reaches(p) && s.sendAtOnce(p)
}

// mayBegin reports whether a message may go unasked now.
func (s *sender) mayBegin(size int) bool { return s.c.line.isClear() && s.c.line.sent.HasRoom(size) }

// noteBegun follows its first frame.
func (s *sender) noteBegun(size int) {
	s.c.line.sent.Occupy(size)
	s.active = true
	s.c.counters.BytesCopied += uint64(size)
}

// admit charges r to the window, waiting for a place in its turn.
func (s *sender) admit(ctx context.Context, r *request) error {
	c := s.c
	switch {
	case c.life.refusal != nil:
		return c.life.refusal
	case s.awaiting.Empty() && c.line.sent.CanAdmit():
		c.line.sent.Admit(r.op.Size)
		return nil
	}
	c.counters.Waits++
	err := s.awaiting.wait(ctx, r)
	if err == nil {
		err = c.life.refusal
	}
	if err != nil && r.stage == admitted {
		c.line.sent.Refund(r.op.Size)
	}
	return err
}

func (s *sender) add(r *request) { s.queue.push(r) }

func (s *sender) hasWork() bool { return s.awaitsCredit() || s.supplying.left > 0 }

// post sends what it can of the queue, and admits those that wait.
func (s *sender) post() {
	l := &s.c.line
	for r := s.queue.Front(); r != nil && l.isClear(); r = s.queue.Front() {
		if r.op.Size > l.caps.Eager {
			if !s.postAsk(r) {
				break
			}
		} else if full, ok := s.postFrames(r); !ok {
			r.withdraw(mem.ErrGone)
			l.postControl()
		} else if full {
			break
		} else if s.c.life.running() { // otherwise the teardown fails it
			r.finish(nil)
		}
	}
	if s.supplying.left > 0 {
		s.postPieces()
	}
	for r := s.awaiting.Front(); r != nil && l.sent.CanAdmit(); r = s.awaiting.Front() {
		l.sent.Admit(r.op.Size)
		r.stage = admitted
		s.awaiting.call()
	}
}

// postFrames goes on with the queue's first message. It is not ok if its memory has gone.
func (s *sender) postFrames(r *request) (full, ok bool) {
	l, size := &s.c.line, r.op.Size
	if r.op.MayFault {
		if !remains(&r.op) {
			return false, false
		}
		defer guard.Catch(debug.SetPanicOnFault(true))
	}
	if r.stage == queued {
		kind, at := wire.Message, sourceOf(&r.op, 0, size)
		body := at.next(l.scratch[:0], l.caps.MaxFrame)
		if at.left > 0 {
			f := wire.Frame{Kind: wire.Begin, Size: uint64(size)}
			kind, at = f.Kind, sourceOf(&r.op, 0, size)
			body = at.gather(f.AppendBody(l.scratch[:0]))
		}
		if !s.mayBegin(size) || !l.send(kind, body) {
			return true, true
		}
		s.noteBegun(size)
		r.stage, s.source = begun, at
	}
	return !s.source.send(l, wire.More), true
}

// withdraw reports whether the peer can still be kept from receiving r, and if so sees to that.
func (s *sender) withdraw(r *request) bool {
	switch r.stage {
	case queued:
		s.c.line.sent.Refund(r.op.Size)
	case begun:
		s.c.line.tell(wire.Frame{Kind: wire.Drop})
	default:
		return s.abort(r)
	}
	return true
}

// idle gives back room that has not been used since the last call.
func (s *sender) idle() {
	if !s.active && s.c.line.sent.Narrow() {
		s.c.line.tell(wire.Frame{Kind: wire.Narrow})
	}
	s.active = false
}

// stop wakes the calls that wait for admission, to be refused.
func (s *sender) stop() { s.awaiting.callAll() }

// end follows the failing of every request.
func (s *sender) end() {
	s.asks, s.granted, s.source, s.supplying = fifo.Queue[ask]{}, fifo.Queue[ask]{}, source{}, supplying{}
}

// awaitsCredit reports whether the returns on an inbound frame may let something go out.
func (s *sender) awaitsCredit() bool { return !s.queue.Empty() || !s.awaiting.Empty() }
