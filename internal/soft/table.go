package soft

import (
	"fmt"
	"hash/maphash"
	"syscall"
)

// table gives objects 24-bit numbers. They follow a secret permutation, so they
// are hard to guess and come round again only after all the others have.
type table[T any] struct {
	objects map[uint32]*T
	seed    maphash.Seed
	drawn   uint32
}

var errTableFull = fmt.Errorf("%s has %d objects of this kind; close some: %w", Name, maxObjects, syscall.ENOMEM)

func (t *table[T]) add(object *T) (uint32, error) {
	if t.objects == nil {
		t.objects, t.seed = map[uint32]*T{}, maphash.MakeSeed()
	}
	for len(t.objects) < maxObjects {
		// 0 and 1 name management queue pairs, and all ones a multicast.
		if n := t.draw(); n > 1 && n != max24 && t.objects[n] == nil {
			t.objects[n] = object
			return n, nil
		}
	}
	return 0, errTableFull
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
