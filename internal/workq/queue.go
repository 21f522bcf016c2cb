// Package workq turns ops into the work requests of one send queue. It is the
// request engine of both the verbs rail and package pollers.
//
// Each call posts one run: a chain of work requests whose last is signalled. That
// completion also frees the entries of the unsignalled sends before it, so the
// queue is never overrun. A Queue has no lock, and is used under its owner's.
package workq

import (
	"encoding/binary"
	"math/bits"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// WordSize is the size of an atomic.
const WordSize = 8

// Poster is a queue pair.
type Poster interface {
	PostSend([]driver.SendRequest) (int, error)
}

// Config describes a send queue.
type Config struct {
	QP Poster
	// Refused is told of a post that failed, or whose source had gone. Only the last request of a run was sure not to be taken.
	Refused func(error)
	// ID is the ID of the first run. The others follow it, up to Runs(Depth).
	ID uint64

	Depth int
	Spare int // entries that ops leave to Send
	Chain int // the most work requests in a run

	Width, ReadWidth int // the most SGEs in one
	Inline           int // the largest write or Send that is copied during its post

	Piece  int // the most bytes in a run
	Window int // a run begins only while no more bytes than this are under way

	// Tag is the bits of a segment's Addr that name a queue, and are no part of the address. A run ends where they change.
	Tag uint64
	// Proof, if set, is a read that follows each write, whose own completion does not show that it landed.
	Proof *driver.SendRequest
	// Words takes what atomics fetch, one for each of Runs(Depth).
	Words Memory
}

// Memory is registered bytes.
type Memory struct {
	Bytes []byte
	Key   uint32
}

// SGE names n of the bytes.
func (m *Memory) SGE(offset, n int) driver.SGE {
	return driver.SGE{Addr: Address(m.Bytes) + uint64(offset), Len: uint32(n), Key: m.Key}
}

// Address is how a device names b, which must not move.
func Address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Runs is how many IDs a queue of this depth uses.
func Runs(depth int) int { return 1 << bits.Len(uint(max(depth, 1)-1)) }

// Queue counts a send queue.
type Queue struct {
	Config

	// These count what is under way, for the owner to read.
	Used   int // entries
	Staged int // Sends whose bytes the device has yet to fetch
	Writes int // writes that were posted to their end
	Copies int // runs that pass through a bounce buffer
	Bytes  int

	quiet, quietStaged int // of Used and Staged, since the last signalled request

	runs       []run
	head, tail int
	chain      []driver.SendRequest // filled in field by field, which is much quicker than copying
	sges       []driver.SGE
}

type run struct {
	op              *rail.Op
	bytes           uint32
	entries         uint16
	staged          uint8
	endsWrite, done bool
	bounced         *piece
}

// Open makes q an empty queue.
func (q *Queue) Open(cfg Config) {
	*q = Queue{Config: cfg, runs: make([]run, Runs(cfg.Depth)), chain: make([]driver.SendRequest, 2)}
	q.sges = make([]driver.SGE, max(cfg.Width, cfg.ReadWidth, 1))
}

var opcodes = [...]driver.Opcode{
	rail.Write: driver.OpWrite, rail.Read: driver.OpRead, rail.Send: driver.OpSend, rail.Receive: driver.OpSend,
	rail.CompareAndSwap: driver.OpCompareAndSwap, rail.FetchAdd: driver.OpFetchAdd,
}

// Post posts the next run of a read, write, atomic or send that has its keys. An op
// without segments is one empty request. After a refusal it gives Full.
func (q *Queue) Post(op *rail.Op) rail.Outcome {
	room := q.Depth - q.Spare - q.Used
	if q.Proof != nil {
		room--
	}
	if room <= 0 || q.Bytes > q.Window {
		return rail.Full
	}
	limit, through := q.Piece, (*piece)(nil)
	if b := bounceOf(op); b != nil {
		if through = b.vacant(); through == nil {
			return rail.Full
		}
		limit = min(limit, len(through.Bytes))
	}

	at, id := op.At, q.NextID()
	n, bytes, ends := 1, 0, true
	switch w := &q.chain[0]; {
	case len(op.Segments) == 0:
		*w = driver.SendRequest{ID: id, Op: opcodes[op.Kind]}
	case op.Kind == rail.CompareAndSwap || op.Kind == rail.FetchAdd:
		s := &op.Segments[0]
		q.sges[0], at.Segment = q.Words.SGE(q.place(q.tail)*WordSize, WordSize), 1
		*w = driver.SendRequest{
			ID: id, Op: opcodes[op.Kind], SGEs: q.sges[:1], RemoteAddr: s.Addr &^ q.Tag, RemoteKey: s.Key,
			CompareAdd: op.Operands[0], Swap: op.Operands[1],
		}
	case len(op.Segments) == 1 && at.Offset == 0 && len(op.Segments[0].Bytes) <= limit: // most ops, for a fifth of fill's cost
		s := &op.Segments[0]
		bytes, at.Segment = len(s.Bytes), 1
		q.sges[0] = driver.SGE{Addr: Address(s.Bytes), Len: uint32(bytes), Key: s.LocalKey}
		w.ID, w.Op, w.Flags, w.SGEs, w.RemoteAddr, w.RemoteKey = id, opcodes[op.Kind], 0, q.sges[:1], s.Addr&^q.Tag, s.Key
		if bytes <= q.inlineLimit(op) {
			w.Flags = driver.Inline
		}
	default:
		n, bytes, ends = q.fill(op, &at, min(room, q.Chain), limit)
	}
	if through != nil && !through.load(op, q.chain[:n], bytes) {
		q.Refused(mem.ErrGone)
		return rail.Full
	}
	if ends = ends && op.Kind == rail.Write; ends && q.Proof != nil {
		q.chain[n] = *q.Proof
		q.chain[n].ID = id
		n++
	}
	q.chain[n-1].Flags |= driver.Signaled
	if _, err := q.QP.PostSend(q.chain[:n]); err != nil {
		q.Refused(err)
		return rail.Full
	}

	// The rest overlaps with the device's work.
	e := q.book(op, n)
	e.bytes, e.endsWrite = uint32(bytes), ends
	if q.Bytes += bytes; ends {
		q.Writes++
	}
	if through != nil {
		e.bounced, through.busy = through, true
		q.Copies++
	}
	if op.At = at; at.Segment < len(op.Segments) {
		return rail.Partly
	}
	return rail.Posted
}

func (q *Queue) inlineLimit(op *rail.Op) int {
	if op.Kind == rail.Read || op.MayFault { // the provider copies in C, where a fault is fatal
		return 0
	}
	return q.Inline
}

// fill puts op's next bytes, up to limit, in at most room requests of the chain, and leaves
// space for one more. ends says that no segment follows that is for this queue.
func (q *Queue) fill(op *rail.Op, at *rail.Cursor, room, limit int) (n, bytes int, ends bool) {
	rest, offset, width, inline := op.Segments[at.Segment:], at.Offset, q.Width, q.inlineLimit(op)
	if op.Kind == rail.Read {
		width = q.ReadWidth
	}
	if len(rest) > 1 && len(q.chain) <= q.Chain { // most queues never need a long chain
		q.chain, q.sges = make([]driver.SendRequest, q.Chain+1), make([]driver.SGE, len(q.sges)+2*q.Chain)
	}
	if offset == 0 && op.Kind < rail.Send {
		n, bytes = q.fillLone(op, rest[:min(len(rest), room)], limit)
	}
	id, opcode, tag, sges := q.NextID(), opcodes[op.Kind], rest[0].Addr&q.Tag, q.sges[n:]
	rest = rest[n:]
	for {
		w, s, count, start := &q.chain[n], &rest[0], 0, bytes
		w.ID, w.Op, w.Flags, w.RemoteAddr, w.RemoteKey = id, opcode, 0, s.Addr-tag+uint64(offset), s.Key
		for {
			size := min(len(s.Bytes)-offset, limit-bytes)
			sges[count] = driver.SGE{Addr: Address(s.Bytes) + uint64(offset), Len: uint32(size), Key: s.LocalKey}
			if count, bytes, offset = count+1, bytes+size, offset+size; offset == len(s.Bytes) {
				rest, offset = rest[1:], 0
			}
			if len(rest) == 0 || bytes == limit || count == width || !joins(op, s, &rest[0]) {
				break
			}
			s = &rest[0]
		}
		if n, w.SGEs, sges = n+1, sges[:count], sges[count:]; bytes-start <= inline {
			w.Flags = driver.Inline
		}
		if ends = len(rest) == 0 || rest[0].Addr&q.Tag != tag; ends || n == room || bytes == limit || len(sges) < width {
			*at = rail.Cursor{Segment: len(op.Segments) - len(rest), Offset: offset}
			return n, bytes, ends
		}
	}
}

// fillLone begins the chain with the segments that are each one whole request, and leaves at least the
// last to fill. That is most of a batch, for a third of fill's cost.
func (q *Queue) fillLone(op *rail.Op, segments []rail.Segment, limit int) (n, bytes int) {
	id, opcode, inline, tag := q.NextID(), opcodes[op.Kind], q.inlineLimit(op), segments[0].Addr&q.Tag
	for ; n+1 < len(segments); n++ {
		s, next, w, sge := &segments[n], &segments[n+1], &q.chain[n], &q.sges[n]
		size := len(s.Bytes)
		if bytes+size >= limit || next.Addr == s.Addr+uint64(size) || next.Addr&q.Tag != tag {
			break
		}
		bytes, *sge = bytes+size, driver.SGE{Addr: Address(s.Bytes), Len: uint32(size), Key: s.LocalKey}
		w.ID, w.Op, w.Flags, w.SGEs, w.RemoteAddr, w.RemoteKey = id, opcode, 0, unsafe.Slice(sge, 1), s.Addr-tag, s.Key
		if size <= inline {
			w.Flags = driver.Inline
		}
	}
	return n, bytes
}

// joins reports whether one work request can go on from s to next.
func joins(op *rail.Op, s, next *rail.Segment) bool {
	return next.Addr == s.Addr+uint64(len(s.Bytes)) && next.Key == s.Key || op.Kind >= rail.Send
}

// Cut returns the size of the work request of at most limit bytes that op would have at at, and moves on. It needs no lock.
func (q *Queue) Cut(op *rail.Op, at *rail.Cursor, limit int) (bytes int) {
	if b := bounceOf(op); b != nil {
		limit = min(limit, len(b.pieces[0].Bytes))
	}
	for count := 1; ; count++ {
		s := &op.Segments[at.Segment]
		size := min(len(s.Bytes)-at.Offset, limit-bytes)
		if bytes, at.Offset = bytes+size, at.Offset+size; at.Offset == len(s.Bytes) {
			*at = rail.Cursor{Segment: at.Segment + 1}
		}
		if at.Segment == len(op.Segments) || bytes == limit || count == q.Width || !joins(op, s, &op.Segments[at.Segment]) {
			return bytes
		}
	}
}

// Stop posts no more of op, and says whether any of it is still under way.
func Stop(op *rail.Op) rail.Outcome {
	if op.At.Segment = len(op.Segments); op.Pending == 0 {
		return rail.Finished
	}
	return rail.Posted
}

// MaxQuietStaged is how many Sends can stay Staged with no completion on its way.
const MaxQuietStaged = 2

// Send posts a message that belongs to no op, for which the caller has seen room. It asks for a completion
// only if signal is set, or to free entries. It reports whether the bytes are the device's until Staged falls.
func (q *Queue) Send(from driver.SGE, signal bool) (staged bool) {
	w := &q.chain[0]
	q.sges[0] = from
	w.ID, w.Op, w.Flags, w.SGEs = q.NextID(), driver.OpSend, 0, q.sges[:1]
	switch {
	case from.Len == 0:
		w.SGEs = nil
	case int(from.Len) <= q.Inline:
		w.Flags = driver.Inline
	default:
		staged = true
		q.Staged++
		q.quietStaged++
	}
	if signal || q.quiet >= q.Depth/4 || q.quietStaged > MaxQuietStaged {
		w.Flags |= driver.Signaled
		q.book(nil, 1)
	} else {
		q.Used++
		q.quiet++
	}
	if _, err := q.QP.PostSend(q.chain[:1]); err != nil {
		q.Refused(err)
	}
	return staged
}

func (q *Queue) place(run int) int { return run & (len(q.runs) - 1) }

// NextID is the ID of the next run.
func (q *Queue) NextID() uint64 { return q.ID + uint64(q.place(q.tail)) }

// Book counts a signalled request, with NextID, that the caller has posted as the whole of op.
func (q *Queue) Book(op *rail.Op) {
	op.At.Segment = len(op.Segments)
	q.book(op, 1)
}

func (q *Queue) book(op *rail.Op, entries int) *run {
	e := &q.runs[q.place(q.tail)]
	q.tail++
	e.op, e.entries, e.staged = op, uint16(q.quiet+entries), uint8(q.quietStaged)
	q.Used, q.quiet, q.quietStaged = q.Used+entries, 0, 0
	if op != nil {
		op.Pending++
	}
	return e
}

// Idle reports whether every run has been retired.
func (q *Queue) Idle() bool { return q.head == q.tail }

// Complete notes the completion of the run with this ID, and returns its op, if it has one.
func (q *Queue) Complete(id uint64) *rail.Op {
	e := &q.runs[q.place(int(id-q.ID))]
	e.done = e.entries > 0
	return e.op
}

// Retire frees the runs that have completed until an op ends, and returns it, or nil.
// It goes in order, although on iWARP a write's completion may pass a read's.
func (q *Queue) Retire() *rail.Op {
	for {
		i := q.place(q.head)
		e := &q.runs[i]
		if !e.done {
			return nil
		}
		op := e.op
		q.head++
		q.Used, q.Staged, q.Bytes = q.Used-int(e.entries), q.Staged-int(e.staged), q.Bytes-int(e.bytes)
		if e.endsWrite {
			q.Writes--
		}
		if e.bounced != nil {
			q.Copies--
			e.bounced.unload(op, int(e.bytes))
		}
		if *e = (run{}); op == nil {
			continue
		}
		if op.Kind == rail.CompareAndSwap || op.Kind == rail.FetchAdd {
			op.Result = binary.NativeEndian.Uint64(q.Words.Bytes[i*WordSize:])
		}
		if op.Pending--; op.Pending == 0 && op.At.Segment == len(op.Segments) {
			return op
		}
	}
}
