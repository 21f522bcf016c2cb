package mem

// node puts the value that contains it on one list at a time, with no allocation.
type node[T any] struct {
	prev, next *node[T]
	value      *T
}

// list is a doubly linked list, newest first.
type list[T any] struct {
	head *node[T]
}

func (l *list[T]) push(n *node[T], value *T) {
	n.prev, n.next, n.value = nil, l.head, value
	if l.head != nil {
		l.head.prev = n
	}
	l.head = n
}

func (l *list[T]) remove(n *node[T]) {
	if n.prev != nil {
		n.prev.next = n.next
	} else {
		l.head = n.next
	}
	if n.next != nil {
		n.next.prev = n.prev
	}
	n.prev, n.next = nil, nil
}

// first is nil if the list is empty.
func (l *list[T]) first() *T {
	if l.head == nil {
		return nil
	}
	return l.head.value
}

// all yields every value. The loop may remove the one that it is given.
func (l *list[T]) all(yield func(*T) bool) {
	for n := l.head; n != nil; {
		next := n.next
		if !yield(n.value) {
			return
		}
		n = next
	}
}
