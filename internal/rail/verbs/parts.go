package verbs

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// A large message crosses the bulk pair in parts, with a posted receive for each. Its plan is their lengths.
const (
	maxParts    = 31
	maxPartSize = 1 << 30
	lengthSize  = 4
)

// parts is the receiving of large messages.
type parts struct {
	receives fifo.Queue[*rail.Op]
	posted   int
	request  [1]driver.RecvRequest
	sge      [1]driver.SGE
}

var errManyParts = errors.New("the message has too many parts")

func (r *end) plan(op *rail.Op) error {
	if err := r.local.Register(op); err != nil {
		return err
	}
	for at := (rail.Cursor{}); at.Segment < len(op.Segments); {
		if len(op.Plan) == maxParts*lengthSize {
			op.Plan = op.Plan[:0]
			return errManyParts
		}
		op.Plan = le.AppendUint32(op.Plan, uint32(r.pairs[bulk].Cut(op, &at, r.at.partSize)))
	}
	return nil
}

func (r *end) checkPlan(op *rail.Op) error {
	if len(op.Plan)%lengthSize != 0 || len(op.Plan) > maxParts*lengthSize {
		return fmt.Errorf("%w: it has too many parts, or half of one", rail.ErrBadPlan)
	}
	var sum uint64
	for plan := op.Plan; len(plan) > 0; plan = plan[lengthSize:] {
		n := le.Uint32(plan)
		if n == 0 || n > maxPartSize {
			return fmt.Errorf("%w: a part cannot be %d bytes long", rail.ErrBadPlan, n)
		}
		sum += uint64(n)
	}
	if sum != uint64(op.Size) {
		return fmt.Errorf("%w: parts of %d bytes do not make a message of %d", rail.ErrBadPlan, sum, op.Size)
	}
	return r.local.Register(op)
}

func (r *end) postPart(op *rail.Op) rail.Outcome {
	p := &r.pairs[bulk]
	// Posted receives cannot be recalled, so a message that was withdrawn uses them up with empty parts.
	if len(op.Segments) > 0 || op.At.Offset+lengthSize >= len(op.Plan) {
		return p.Post(op)
	}
	if p.Used == p.Depth {
		return rail.Full
	}
	op.At.Offset += lengthSize
	p.Send(driver.SGE{}, false)
	return rail.Partly
}

func (r *end) expectParts(op *rail.Op) rail.Outcome {
	ps, n := &r.parts, len(op.Plan)/lengthSize
	if ps.posted+n > maxParts {
		return rail.Full
	}
	ps.posted, op.Pending, op.Result = ps.posted+n, n, 0
	ps.receives.Push(op)
	into := memory{Bytes: op.Segments[0].Bytes, Key: op.Segments[0].LocalKey}
	for offset, plan := 0, op.Plan; len(plan) > 0; plan = plan[lengthSize:] {
		r.postReceive(&r.pairs[bulk], idPart, into.SGE(offset, int(le.Uint32(plan))))
		offset += int(le.Uint32(plan))
	}
	return rail.Posted
}

func (r *end) postReceive(p *pair, queue int, into driver.SGE) {
	ps := &r.parts
	ps.sge[0], ps.request[0] = into, driver.RecvRequest{ID: r.id(queue), SGEs: ps.sge[:min(into.Len, 1)]}
	r.postReceives(p.direct, ps.request[:])
}

// partArrived counts its bytes, so Result falls short of the size if any part does.
func (r *end) partArrived(size int) {
	ps := &r.parts
	op := *ps.receives.At(0)
	ps.posted--
	r.heard += uint64(max(size, 1))
	op.Result += uint64(size)
	if op.Pending--; op.Pending == 0 {
		ps.receives.Drop()
		op.Done(op)
	}
}
