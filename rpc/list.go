package rpc

// list is a queue that allocates nothing, and that an item can leave from anywhere.
type list[T any] struct{ first, last *link[T] }

// link is an item's place in at most one list.
type link[T any] struct {
	item       *T
	in         *list[T]
	prev, next *link[T]
}

// front returns the oldest item, or nil.
func (l *list[T]) front() *T {
	if l.first == nil {
		return nil
	}
	return l.first.item
}

// items returns them all, oldest first.
func (l *list[T]) items() (all []*T) {
	for k := l.first; k != nil; k = k.next {
		all = append(all, k.item)
	}
	return all
}

func (l *list[T]) push(k *link[T], item *T) {
	*k = link[T]{item: item, in: l, prev: l.last}
	if l.last == nil {
		l.first = k
	} else {
		l.last.next = k
	}
	l.last = k
}

// leave reports whether the item was in a list.
func (k *link[T]) leave() bool {
	if k.in == nil {
		return false
	}
	if k.prev == nil {
		k.in.first = k.next
	} else {
		k.prev.next = k.next
	}
	if k.next == nil {
		k.in.last = k.prev
	} else {
		k.next.prev = k.prev
	}
	*k = link[T]{}
	return true
}
