package soft

import (
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// mailbox is a queue of events behind a descriptor. One of CQs is a completion channel.
type mailbox[T any] struct {
	signal

	mu    sync.Mutex
	queue fifo.Queue[T]
}

func newMailbox[T any]() (*mailbox[T], error) {
	s, err := newSignal()
	return &mailbox[T]{signal: s}, err
}

// put signals even if the descriptor is readable, since sleepers wait for an edge.
func (m *mailbox[T]) put(event T) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.queue.Push(event)
	m.raise()
}

// NextEvent returns the oldest. Once none is left, the descriptor stops being readable.
func (m *mailbox[T]) NextEvent() (event T, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.queue.Len() <= 1 {
		m.clear()
	}
	if m.queue.Len() == 0 {
		return event, syscall.EAGAIN
	}
	return m.queue.Pop(), nil
}

func (m *mailbox[T]) FD() int { return int(m.signal) }

// withdraw removes the events of an object that is being closed.
func (m *mailbox[T]) withdraw(match func(*T) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.queue.RemoveAll(match)
}
