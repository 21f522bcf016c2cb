package fifo

// List is a queue that allocates nothing, and that an item can leave from anywhere. Its zero value is empty.
type List[T any] struct{ first, last *Link[T] }

// Link is an item's place in at most one List. It is a field of the item.
type Link[T any] struct {
	item       *T
	in         *List[T]
	prev, next *Link[T]
}

// Empty reports whether l has no item.
func (l *List[T]) Empty() bool { return l.first == nil }

// Front returns the first item, or nil.
func (l *List[T]) Front() *T {
	if l.first == nil {
		return nil
	}
	return l.first.item
}

// Back returns the last item, or nil.
func (l *List[T]) Back() *T {
	if l.last == nil {
		return nil
	}
	return l.last.item
}

// All yields the items, from the front. The loop may remove the one that it is given, and no later one.
func (l *List[T]) All(yield func(*T) bool) {
	for k := l.first; k != nil; {
		next := k.next
		if !yield(k.item) {
			return
		}
		k = next
	}
}

// Push adds item, whose link k is in no list, at the back.
func (l *List[T]) Push(k *Link[T], item *T) {
	*k = Link[T]{item: item, in: l, prev: l.last}
	if l.last == nil {
		l.first = k
	} else {
		l.last.next = k
	}
	l.last = k
}

// PushFront is Push at the front.
func (l *List[T]) PushFront(k *Link[T], item *T) {
	*k = Link[T]{item: item, in: l, next: l.first}
	if l.first == nil {
		l.last = k
	} else {
		l.first.prev = k
	}
	l.first = k
}

// In returns the list that the item is in, or nil.
func (k *Link[T]) In() *List[T] { return k.in }

// Leave reports whether the item was in a list.
func (k *Link[T]) Leave() bool {
	l, prev, next := k.in, k.prev, k.next
	if l == nil {
		return false
	}
	if prev == nil {
		l.first = next
	} else {
		prev.next = next
	}
	if next == nil {
		l.last = prev
	} else {
		next.prev = prev
	}
	*k = Link[T]{}
	return true
}
