// Package ring passes bytes both ways between two processes that share memory.
//
// Each direction has a ring of cells. A cell starts with a word that says it is
// valid, and holds a short record itself, so that a small message moves no
// shared index. Longer records lie in an area that is refilled from its start
// whenever it is empty, so that light use keeps few pages resident.
//
// The peer can write every byte at any time. Nothing read from the memory is
// used without bounds.
package ring

import (
	"errors"
	"sync/atomic"
	"unsafe"
)

const (
	lineSize = 128 // processors fetch cache lines in pairs
	cells    = 64
	cellRoom = lineSize - 8
	areaSize = 256 << 10
	// narrowSize is the part of the area that is used until Widen.
	narrowSize = 36 << 10

	// maxRecord lets the consumer copy one record while the producer fills the next.
	maxRecord = 32 << 10
	minRecord = 1 << 10
	// warmSize is how far into the area the producer goes before it looks whether it can start again.
	warmSize = 8 << 10
	// reportEvery is how many cells the consumer may use before it says so.
	reportEvery = cells / 4

	fieldBits = 20
	fieldMask = 1<<fieldBits - 1
	countMask = 1<<24 - 1

	// Size is the size of the shared memory.
	Size = int(unsafe.Sizeof(layout{}))
)

type layout struct {
	sides [2]side
	_     [4096 - 2*unsafe.Sizeof(side{})]byte
	cells [2][cells]cell
	areas [2][areaSize]byte
	// A tray holds a loan that the peer could not read. Until then it takes no memory.
	trays [2][MaxLoan]byte
}

// side is what one end says about itself.
type side struct {
	asleep   atomic.Uint64
	_        [lineSize - 8]byte
	consumed atomic.Uint64
	_        [lineSize - 8]byte

	proofAddr, proof, borrows atomic.Uint64
	_                         [lineSize - 24]byte

	loans [Loans]atomic.Uint64
	_     [lineSize - 8*Loans]byte
}

type cell struct {
	word  atomic.Uint64 // from the top: the count of cells so far, offset, length
	bytes [cellRoom]byte
}

// The reasons for which a sleeper wants the doorbell rung.
const (
	wantsInput = 1 << iota
	wantsRoom
)

// ErrCorrupt reports a record that lies outside the shared memory.
var ErrCorrupt = errors.New("a record lies outside the shared memory")

// End is one process's view of the memory. It is not safe for concurrent use.
type End struct {
	own, peer *side
	out, in   *[cells]cell
	outArea   *[areaSize]byte
	inArea    *[areaSize]byte
	outTray   *[MaxLoan]byte
	inTray    *[MaxLoan]byte

	// Bell is set when the peer must be woken. Whoever does so clears it.
	Bell bool

	produced, freed uint64 // cells
	size            int    // of the part of the area in use
	at              int    // where the next long record goes
	long            [cells]longRecord
	oldest, newest  uint64 // indices of those not known to be consumed

	consumed uint64
}

type longRecord struct{ cell, at uint32 }

// New returns the creator's or the other end of mem, which is Size bytes
// long, aligned to a page, and at first zero.
func New(mem []byte, creator bool) *End {
	m, own, peer := (*layout)(unsafe.Pointer((*[Size]byte)(mem))), 0, 1
	if !creator {
		own, peer = peer, own
	}
	return &End{
		size: narrowSize,
		own:  &m.sides[own], out: &m.cells[own], outArea: &m.areas[own], outTray: &m.trays[own],
		peer: &m.sides[peer], in: &m.cells[peer], inArea: &m.areas[peer], inTray: &m.trays[peer],
	}
}

// Widen lets records use the whole area, which is quicker for bulk data and keeps more pages resident.
func (e *End) Widen() { e.size = areaSize }

// refresh learns what the peer has consumed.
func (e *End) refresh() {
	e.freed = min(max(e.peer.consumed.Load(), e.freed), e.produced)
	for e.oldest < e.newest && int32(e.long[e.oldest%cells].cell-uint32(e.freed)) < 0 {
		e.oldest++
	}
	if e.oldest == e.newest {
		e.at = 0
	}
}

// Room returns where the next record may be built, or nil if the ring is full.
func (e *End) Room() []byte {
	if e.at < warmSize && e.produced-e.freed < cells {
		if room := e.room(); room != nil {
			return room
		}
	}
	if e.refresh(); e.produced-e.freed == cells {
		return nil
	}
	return e.room()
}

func (e *End) room() []byte {
	limit := e.size
	if e.oldest < e.newest {
		first := int(e.long[e.oldest%cells].at)
		if e.at > first && e.size-e.at < minRecord {
			e.at = 0
		}
		if e.at <= first {
			limit = first
		}
	}
	if limit-e.at < minRecord {
		return nil
	}
	limit = min(limit, e.at+maxRecord)
	return e.outArea[e.at:limit:limit]
}

// Publish sends the first n bytes of what Room returned; n is not 0.
func (e *End) Publish(n int) {
	if n <= cellRoom {
		copy(e.out[e.produced%cells].bytes[:], e.outArea[e.at:e.at+n])
	}
	e.Commit(n)
}

// RoomFor is Room for a record of exactly n bytes, which Commit then sends with no further copy.
func (e *End) RoomFor(n int) []byte {
	if n <= cellRoom && e.produced-e.freed < cells {
		return e.out[e.produced%cells].bytes[:n]
	}
	switch room := e.Room(); {
	case len(room) < n:
		return nil
	case n <= cellRoom:
		return e.out[e.produced%cells].bytes[:n]
	default:
		return room[:n]
	}
}

// Commit sends the n bytes that RoomFor returned; n is not 0.
func (e *End) Commit(n int) {
	c, at := &e.out[e.produced%cells], 0
	if n > cellRoom {
		e.long[e.newest%cells] = longRecord{uint32(e.produced), uint32(e.at)}
		e.newest++
		at, e.at = e.at, e.at+(n+lineSize-1)&^(lineSize-1)
	}
	e.produced++
	c.word.Store(e.produced<<(2*fieldBits) | uint64(at)<<fieldBits | uint64(n))
	e.alert(wantsInput)
}

func (e *End) alert(reason uint64) {
	if e.peer.asleep.Load()&reason != 0 && e.peer.asleep.Swap(0) != 0 {
		e.Bell = true
	}
}

func (e *End) nextWord() (uint64, bool) {
	word := e.in[e.consumed%cells].word.Load()
	return word, word>>(2*fieldBits) == (e.consumed+1)&countMask
}

// Readable reports whether a record is waiting. It needs to be kept apart only from Consume.
func (e *End) Readable() bool {
	_, ok := e.nextWord()
	return ok
}

// Peek returns the next record, or nil.
func (e *End) Peek() ([]byte, error) {
	word, ok := e.nextWord()
	switch at, n := word>>fieldBits&fieldMask, word&fieldMask; {
	case !ok:
		return nil, nil
	case n == 0 || at+n > areaSize:
		return nil, ErrCorrupt
	case n <= cellRoom:
		return e.in[e.consumed%cells].bytes[:n], nil
	default:
		return e.inArea[at : at+n], nil
	}
}

// Consume gives the record that Peek returned back to the peer.
func (e *End) Consume(record []byte) {
	if e.consumed++; len(record) > cellRoom || e.consumed%reportEvery == 0 {
		e.own.consumed.Store(e.consumed)
		e.alert(wantsRoom)
	}
}

// Sleep asks for the doorbell at the next record or Nudge, and if room is set, also when
// the peer frees room, or ends or declines a loan. The caller must look once more afterwards.
func (e *End) Sleep(room bool) {
	reasons := uint64(wantsInput)
	if room {
		reasons |= wantsRoom
	}
	e.own.asleep.Store(reasons)
}

// Wake undoes Sleep.
func (e *End) Wake() { e.own.asleep.Store(0) }
