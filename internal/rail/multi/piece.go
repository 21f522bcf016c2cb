package multi

import (
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// piece is a part of one of the owner's ops, as an op on a lane. Before it is posted it may be that op's Aid.
type piece struct {
	op      rail.Op
	copies  []rail.Segment // the storage of op's segments, unless it shares the parent's
	holds   []*mem.Use     // for a lane in another domain; those beyond len are spare
	claimed []uint64       // of a whole message that is arriving: the units that have a Receive
	plan    [rail.MaxPlan]byte
	life
}

// life is what is cleared when a piece is reused.
type life struct {
	parent      *rail.Op
	kind        rail.Kind
	from        rail.Cursor
	size, count int // its bytes, and how many of the parent's segments they touch
	loaded      *lane
	shares      bool // the parent's segments suit that lane as they are

	lane  *lane
	link  fifo.Link[piece]
	began time.Duration

	number uint64 // its place in the order of pieces, or its message's
	turn   uint64 // a write's number on its lane, once the rail has taken it
	stamp  uint64 // that of the first frame to follow it
	span   span
	offset int // in its message

	avoid                      uint16 // the pairs that cannot carry it
	strikes, denials           uint8
	started, posted, sent, got bool
}

var piecePool sync.Pool

func newPiece(parent *rail.Op) *piece {
	p, _ := piecePool.Get().(*piece)
	if p == nil {
		p = new(piece)
		p.op.Done = p.done
	}
	p.parent, p.kind = parent, parent.Kind
	return p
}

// takePiece returns the one that Prepare has left, or nil.
func takePiece(op *rail.Op) *piece {
	p, _ := op.Aid.(*piece)
	op.Aid = nil
	return p
}

// Release implements rail.Aid.
func (p *piece) Release() {
	if p != nil {
		p.unload()
		p.life = life{}
		piecePool.Put(p)
	}
}

func (p *piece) isAtomic() bool { return p.kind == rail.CompareAndSwap || p.kind == rail.FetchAdd }

// cut makes p the parent's next bytes from a place, within both limits.
func (p *piece) cut(from rail.Cursor, bytes, segments int) {
	p.from, p.size, p.count = from, 0, 0
	for rest := p.parent.Segments[from.Segment:]; p.count < min(len(rest), segments) && p.size < bytes; from.Offset = 0 {
		p.size = min(p.size+len(rest[p.count].Bytes)-from.Offset, bytes)
		p.count++
	}
}

// end is the place after p.
func (p *piece) end() rail.Cursor {
	at, left := p.from, p.size
	for _, s := range p.sources() {
		if left < len(s.Bytes)-at.Offset {
			at.Offset += left
			break
		}
		at, left = rail.Cursor{Segment: at.Segment + 1}, left-len(s.Bytes)+at.Offset
	}
	return at
}

func (p *piece) sources() []rail.Segment { return p.parent.Segments[p.from.Segment:][:p.count] }

// load makes p's op one that is prepared for l. A Receive's Plan is set first.
func (p *piece) load(l *lane) error {
	if p.loaded == l {
		return nil
	}
	p.fill(l)
	return p.prepare()
}

// address is load for a transfer that l carries, and gives it l's keys. Those come first, as how it is prepared may depend on them.
func (p *piece) address(l *lane) error {
	if p.loaded == l {
		l.translate(p)
		return nil
	}
	p.fill(l)
	l.translate(p)
	return p.prepare()
}

func (p *piece) fill(l *lane) {
	p.unload()
	op, parent, sources := &p.op, p.parent, p.sources()
	op.Kind, op.Size, op.MayFault, op.Operands = p.kind, p.size, parent.MayFault, parent.Operands
	op.Result, op.Copied, op.Err, op.At, op.Pending = 0, 0, nil, rail.Cursor{}, 0
	if p.loaded, p.shares = l, l.first && p.kind <= rail.Read && p.size == parent.Size && arePlain(sources); p.shares {
		op.Segments = sources
		return
	}
	p.copies = slices.Grow(p.copies[:0], len(sources))[:len(sources)]
	op.Segments = p.copies
	offset, left := p.from.Offset, p.size
	for i := range sources {
		from, to := &sources[i], &op.Segments[i]
		n := min(len(from.Bytes)-offset, left)
		to.Bytes, to.Hold, to.Addr, to.Key = from.Bytes[offset:][:n], from.Hold, from.Addr+uint64(offset), from.Key
		offset, left = 0, left-n
	}
	if l.caps.Domain != l.r.caps.Domain {
		p.holds = holdAgain(op.Segments, p.holds)
	}
	switch {
	case p.isAtomic():
		op.Size = parent.Size
	case p.kind == rail.Send:
		op.Plan = p.plan[:0]
	}
}

func (p *piece) prepare() error {
	if p.op.Size == 0 {
		return nil
	}
	err := p.loaded.base.Prepare(&p.op)
	if err != nil {
		p.unload()
	}
	return err
}

// holdAgain gives the segments holds of their own, since one hold has its keys in one domain.
func holdAgain(segments []rail.Segment, holds []*mem.Use) []*mem.Use {
	var last *mem.Use
	for i := range segments {
		s, n := &segments[i], len(holds)
		if s.Hold == nil {
			continue
		}
		if s.Hold != last {
			if holds = slices.Grow(holds, 1)[:n+1]; holds[n] == nil {
				holds[n] = new(mem.Use)
			}
			last = s.Hold
			holds[n].BeginBeside(last)
		}
		s.Hold = holds[len(holds)-1]
	}
	return holds
}

func (p *piece) unload() {
	if p.loaded == nil {
		return
	}
	p.op.Release()
	for _, u := range p.holds {
		u.End()
	}
	clear(p.copies)
	p.loaded, p.holds, p.copies, p.op.Segments = nil, p.holds[:0], p.copies[:0], nil
}

// register pins op's memory for the lanes, so that their pieces find that done. It needs no mutex.
func register(op *rail.Op, lanes []*lane) {
	for _, l := range lanes {
		var last *mem.Use
		for i := range op.Segments {
			hold := op.Segments[i].Hold
			if hold == nil || hold == last {
				continue
			}
			if last = hold; !l.pins(hold) {
				break
			}
		}
	}
}

func (l *lane) pins(hold *mem.Use) bool {
	if l.caps.Domain == nil {
		return true
	}
	if l.caps.Domain != l.r.caps.Domain {
		beside, _ := holdPool.Get().(*mem.Use)
		defer holdPool.Put(beside)
		defer beside.End()
		beside.BeginBeside(hold)
		hold = beside
	}
	_, err := hold.Key(l.caps.Domain)
	return err == nil
}

var holdPool = sync.Pool{New: func() any { return new(mem.Use) }}

// done is the lane's rail's word that p's op has ended.
func (p *piece) done(op *rail.Op) {
	l := p.lane
	switch l.news++; p.kind {
	case rail.Receive:
		l.received(p)
	case rail.Send:
		if p.sent = true; p.got || op.Err != nil {
			l.complete(p)
		}
	default:
		l.complete(p)
	}
}

func (l *lane) complete(p *piece) {
	l.slot.bytes += uint64(p.size)
	if p.began != 0 {
		l.measure(p)
	}
	if p.op.Err == nil {
		l.landed = max(l.landed, p.turn)
	}
	if p.parent.Copied += p.op.Copied; p.isAtomic() {
		p.parent.Result = p.op.Result
	}
	l.r.settle(l.remove(p), p.op.Err)
}

func (l *lane) add(p *piece) {
	p.lane, p.turn = l, 0
	l.pieces.Push(&p.link, p)
	l.count(p.kind, p.size, 1)
	if p.began = 0; p.size >= measurable && len(l.r.slots) > 1 {
		p.began = engine.Uptime()
	}
}

func (l *lane) remove(p *piece) *piece {
	p.link.Leave()
	if l.unposted == p {
		l.unposted = nil
	} else if p.isAtomic() {
		l.atomics--
	}
	p.lane = nil
	l.count(p.kind, p.size, -1)
	return p
}

func (l *lane) count(kind rail.Kind, size, sign int) {
	switch kind {
	case rail.Receive:
		return
	case rail.Write:
		l.writes += sign
	case rail.Send:
		l.messageBytes += sign * size
	}
	l.backlog += sign * size
}
