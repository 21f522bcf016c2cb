// Package fifo has queues that make no garbage.
package fifo

// Queue is first in, first out, and allocates only when it outgrows its past size. Its
// zero value is empty. A pointer to an item is good until the next one is added.
//
// Items are numbered from the first that was ever added, and keep their numbers
// as others leave the front.
type Queue[T any] struct {
	items      []T // its length is a power of two
	head, tail uint64
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return int(q.tail - q.head) }

// Head returns the number of the front item.
func (q *Queue[T]) Head() uint64 { return q.head }

// Tail returns the number that the next item will have.
func (q *Queue[T]) Tail() uint64 { return q.tail }

// Numbered returns the item with that number.
func (q *Queue[T]) Numbered(n uint64) *T { return &q.items[n&uint64(len(q.items)-1)] }

// At returns the item i places from the front.
func (q *Queue[T]) At(i int) *T { return q.Numbered(q.head + uint64(i)) }

// Add adds a zero item at the back, and returns it.
func (q *Queue[T]) Add() *T {
	if q.Len() == len(q.items) {
		q.grow()
	}
	q.tail++
	return q.Numbered(q.tail - 1)
}

// Push adds v at the back.
func (q *Queue[T]) Push(v T) { *q.Add() = v }

// Prepare makes room for the first few items, so that adding them allocates nothing.
func (q *Queue[T]) Prepare() {
	if q.items == nil {
		q.grow()
	}
}

func (q *Queue[T]) grow() {
	old := *q
	q.items = make([]T, max(4, 2*len(old.items)))
	for n := q.head; n < q.tail; n++ {
		*q.Numbered(n) = *old.Numbered(n)
	}
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	v := *q.At(0)
	q.Drop()
	return v
}

// Drop is Pop without the copy.
func (q *Queue[T]) Drop() {
	var zero T
	*q.Numbered(q.head) = zero
	q.head++
}

// Promote moves the item i places from the front to the front, and renumbers those before it.
func (q *Queue[T]) Promote(i int) {
	for ; i > 0; i-- {
		*q.At(i), *q.At(i - 1) = *q.At(i - 1), *q.At(i)
	}
}

// Remove takes that item out.
func (q *Queue[T]) Remove(i int) T {
	q.Promote(i)
	return q.Pop()
}

// RemoveAll takes out the items that match, and renumbers the rest.
func (q *Queue[T]) RemoveAll(match func(*T) bool) {
	for range q.Len() {
		keep := !match(q.At(0))
		if v := q.Pop(); keep {
			q.Push(v)
		}
	}
}

// Index returns the place of the first item that matches, or -1.
func (q *Queue[T]) Index(match func(*T) bool) int {
	for i := range q.Len() {
		if match(q.At(i)) {
			return i
		}
	}
	return -1
}
