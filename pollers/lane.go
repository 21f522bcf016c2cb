package pollers

import (
	"container/list"
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/rdma"
)

// lane counts the slots of a send or receive queue. A work request's ID is its
// slot, so completions may come in any order.
type lane struct {
	slots   []*request
	free    []uint32
	width   int       // the most regions in one work request
	partial *request  // has pieces left to post, and later requests wait behind it
	waiting list.List // the signals of calls that need a slot, oldest first

	// Each slot has a cell for what the device writes beside the caller's regions.
	cells    []byte
	cellSize int
	cellsMR  *rdma.MR
}

func (l *lane) open(depth, cellSize int) {
	l.cellSize = cellSize
	l.slots, l.free = make([]*request, depth), make([]uint32, depth)
	for i := range l.free {
		l.free[i] = uint32(i)
	}
}

func (l *lane) hasRoom() bool { return len(l.free) > 0 && l.partial == nil }

func (l *lane) idle() bool { return len(l.free) == len(l.slots) }

// nextSlot is the slot that occupy takes.
func (l *lane) nextSlot() uint32 { return l.free[len(l.free)-1] }

func (l *lane) occupy(r *request) {
	l.slots[l.nextSlot()] = r
	l.free = l.free[:len(l.free)-1]
	r.posted++
}

// vacate returns the request that was in a slot, or nil.
func (l *lane) vacate(slot uint32) *request {
	if int(slot) >= len(l.slots) || l.slots[slot] == nil {
		return nil
	}
	r := l.slots[slot]
	l.slots[slot], l.free = nil, append(l.free, slot)
	r.posted--
	return r
}

func (l *lane) checkWidth(r *request, field string) error {
	if len(r.segments) <= l.width {
		return nil
	}
	return fmt.Errorf("pollers: %d regions is more than the %d that one message can have here; use fewer, or raise %s: %w",
		len(r.segments), l.width, field, syscall.EINVAL)
}

// cellSGE names part of the next slot's cell. The cells are registered on first use.
func (l *lane) cellSGE(d *domain, from, to int) (_ rdma.SGE, err error) {
	if l.cellsMR == nil {
		l.cells = make([]byte, l.cellSize*len(l.slots))
		if l.cellsMR, err = d.Register(l.cells, rdma.LocalWrite); err != nil {
			return rdma.SGE{}, err
		}
	}
	return l.cellsMR.SGE(int(l.nextSlot())*l.cellSize+from, to-from)
}

func (l *lane) cell(slot uint32) []byte { return l.cells[int(slot)*l.cellSize:][:l.cellSize] }
