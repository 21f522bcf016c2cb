package soft

import (
	"fmt"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// table gives objects 24-bit numbers, and finds them without a lock. Numbers
// follow a secret permutation, so they are hard to guess and come round again
// only after all the others have.
type table[T any] struct {
	slots atomic.Pointer[[]slot[T]]

	mu    sync.Mutex
	seed  maphash.Seed
	drawn uint32
	count int
}

type slot[T any] struct {
	object atomic.Pointer[T]
	number uint32
}

var errTableFull = fmt.Errorf("%s has %d objects of this kind; close some: %w", Name, maxObjects, syscall.ENOMEM)

func slotFor[T any](slots []slot[T], number uint32) *slot[T] {
	return &slots[number&uint32(len(slots)-1)]
}

// find returns the only object that can have the number. The caller checks that it does.
func (t *table[T]) find(number uint32) *T {
	slots := t.slots.Load()
	if slots == nil {
		return nil
	}
	return slotFor(*slots, number).object.Load()
}

func (t *table[T]) add(object *T) (uint32, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count == maxObjects {
		return 0, errTableFull
	}
	slots := t.roomy()
	for {
		// 0 and 1 name management queue pairs, and all ones a multicast.
		n := t.draw()
		if s := slotFor(slots, n); n > 1 && n != packet.NumberMask && s.object.Load() == nil {
			s.number = n
			s.object.Store(object)
			t.count++
			return n, nil
		}
	}
}

// roomy returns slots that are at most half full.
func (t *table[T]) roomy() []slot[T] {
	var old []slot[T]
	if p := t.slots.Load(); p != nil {
		old = *p
	} else {
		t.seed = maphash.MakeSeed()
	}
	if 2*t.count < len(old) {
		return old
	}
	slots := make([]slot[T], max(64, 2*len(old)))
	for i := range old {
		if object := old[i].object.Load(); object != nil {
			s := slotFor(slots, old[i].number)
			s.number = old[i].number
			s.object.Store(object)
		}
	}
	t.slots.Store(&slots)
	return slots
}

// draw passes a counter through a Feistel network.
func (t *table[T]) draw() uint32 {
	const half = 1<<12 - 1
	t.drawn++
	left, right := t.drawn>>12&half, t.drawn&half
	for round := range uint32(4) {
		left, right = right, left^uint32(maphash.Comparable(t.seed, round<<12|right))&half
	}
	return left<<12 | right
}

func (t *table[T]) remove(number uint32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	slotFor(*t.slots.Load(), number).object.Store(nil)
	t.count--
}
