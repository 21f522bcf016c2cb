// Package fifo is a queue that allocates only when it outgrows its past size.
package fifo

// Queue is first in, first out. Its zero value is empty.
type Queue[T any] struct {
	items   []T // its length is a power of two
	head, n int
}

// Len returns the number of items.
func (q *Queue[T]) Len() int { return q.n }

// At returns the item i places from the front. It is good until the queue changes.
func (q *Queue[T]) At(i int) *T { return &q.items[(q.head+i)&(len(q.items)-1)] }

// Push adds v at the back.
func (q *Queue[T]) Push(v T) {
	if q.n == len(q.items) {
		q.grow()
	}
	*q.At(q.n) = v
	q.n++
}

func (q *Queue[T]) grow() {
	items := make([]T, max(4, 2*len(q.items)))
	for i := range q.n {
		items[i] = *q.At(i)
	}
	q.items, q.head = items, 0
}

// Pop removes and returns the front item, which must exist.
func (q *Queue[T]) Pop() T {
	v := q.items[q.head]
	q.Drop()
	return v
}

// Drop is Pop without the copy.
func (q *Queue[T]) Drop() {
	var zero T
	q.items[q.head] = zero
	q.head = (q.head + 1) & (len(q.items) - 1)
	q.n--
}

// Remove takes out the item i places from the front.
func (q *Queue[T]) Remove(i int) T {
	v := *q.At(i)
	for ; i > 0; i-- {
		*q.At(i) = *q.At(i - 1)
	}
	q.Pop()
	return v
}

// Index returns the place of the first item that matches, or -1.
func (q *Queue[T]) Index(match func(*T) bool) int {
	for i := range q.n {
		if match(q.At(i)) {
			return i
		}
	}
	return -1
}
