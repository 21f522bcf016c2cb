package multi

import (
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// A small read or write needs no piece while the first lane leads, since its keys are that lane's.
// The lane gets the owner's op itself, which at this size any rail takes whole or not at all.
const maxDirect = 16 << 10

// directOps is those that are under way, oldest first.
type directOps struct {
	direct     fifo.Queue[directOp]
	directDone func(*rail.Op)
}

type directOp struct {
	op                  *rail.Op
	done                func(*rail.Op) // the owner's
	number, stamp, turn uint64
}

// Prepare readies op for the lanes that are up. Any other prepares its pieces as it gets them.
func (r *Rail) Prepare(op *rail.Op) error {
	v := r.view.Load()
	if v.lead.takesDirect(op) {
		if v.lead.base.Prepare(op) == nil && op.Aid == nil {
			return nil
		}
		op.Release()
	}
	switch op.Kind {
	case rail.Send:
		return r.prepareSend(op, v)
	case rail.Receive:
		return r.prepareReceive(op)
	case rail.Expose:
		return r.prepareGrant(op, v)
	default:
		return prepareTransfer(op, v)
	}
}

// Post takes a piece of a read or a write, and all of any other op.
func (r *Rail) Post(op *rail.Op) (outcome rail.Outcome) {
	if r.ended {
		return rail.Full
	}
	if r.mayPostDirect(op) {
		return r.lead.postDirect(op)
	}
	switch r.posting, outcome = op, rail.Posted; op.Kind {
	case rail.Send:
		r.postSend(op)
	case rail.Receive:
		outcome = r.postReceive(op)
	case rail.Expose:
		r.expose(op)
	case rail.Withdraw:
		r.withdraw(op)
	default:
		outcome = r.postTransfer(op)
	}
	if r.posting == nil {
		outcome = rail.Finished
	}
	if r.posting = nil; r.finished.Len() > 0 {
		r.kick()
	}
	r.beWatchful()
	return outcome
}

func (l *lane) takesDirect(op *rail.Op) bool {
	return op.Kind <= rail.Read && op.Size <= maxDirect && len(op.Segments) == 1 && !op.MayFault &&
		op.Segments[0].Addr&(indirect|scattered) == 0 && l != nil && l.first
}

// mayPostDirect reports whether Prepare left op so, and nothing has to come before it.
func (r *Rail) mayPostDirect(op *rail.Op) bool {
	l := r.lead
	if op.Aid != nil || !l.takesDirect(op) || op.At.Segment > 0 || r.paused || r.transfers.waiting.Len() > 0 || l.unposted != nil {
		return false
	}
	for _, other := range r.lanes {
		if other != l && (other.writes > 0 || other.hasUnproven()) {
			return false
		}
	}
	return true
}

func (l *lane) postDirect(op *rail.Op) rail.Outcome {
	r, done := l.r, op.Done
	op.Done = l.directDone
	outcome := l.rail.Post(op)
	if outcome != rail.Posted {
		op.Done = done
		return outcome
	}
	d := l.direct.Add()
	d.op, d.done, d.number, d.stamp = op, done, r.transfers.next, r.out.end()
	r.transfers.next++
	if l.count(op.Kind, op.Size, 1); op.Kind == rail.Write {
		l.taken++
		if d.turn = l.taken; len(r.slots) > 1 {
			l.wrote(spanOf(op), nil)
		}
	}
	r.beWatchful()
	return outcome
}

func (l *lane) endDirect(op *rail.Op) {
	d := l.direct.At(0)
	if d.op != op { // it was on another queue pair
		l.direct.Promote(l.direct.Index(func(d *directOp) bool { return d.op == op }))
	}
	if op.Done = d.done; op.Err == nil {
		l.landed = max(l.landed, d.turn)
	}
	l.direct.Drop()
	l.news++
	l.slot.bytes += uint64(op.Size)
	l.count(op.Kind, op.Size, -1)
	op.Done(op)
}

func spanOf(direct *rail.Op) span {
	s := &direct.Segments[0]
	low := s.Addr & addressBits
	return span{low: low, high: low + uint64(direct.Size), key: s.Key}
}

// recallDirect follows the closing of the rail, and makes pieces of the ops that it left.
func (l *lane) recallDirect() {
	for l.direct.Len() > 0 {
		d := l.direct.Pop()
		p := newPiece(d.op)
		p.size, p.count, p.number, p.stamp = d.op.Size, 1, d.number, d.stamp
		d.op.Done, d.op.Pending = d.done, 1
		l.count(p.kind, p.size, -1)
		l.add(p)
		p.turn = d.turn
	}
}
