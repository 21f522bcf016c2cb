package soft

import (
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// mailbox is a queue of events behind a descriptor.
type mailbox[T any] struct {
	signal signal
	busy   atomic.Bool // its owner has work that is not an event

	mu     sync.Mutex
	queue  fifo.Queue[T]
	raised bool
}

func newMailbox[T any]() (*mailbox[T], error) {
	s, err := newSignal()
	return &mailbox[T]{signal: s}, err
}

func (m *mailbox[T]) put(event T) {
	m.mu.Lock()
	*m.queue.Add() = event
	m.mu.Unlock()
	m.wake()
}

// wake signals even if the descriptor is readable, since sleepers wait for an edge.
func (m *mailbox[T]) wake() {
	m.mu.Lock()
	m.raised = true
	m.signal.raise()
	m.mu.Unlock()
}

// take returns the oldest event. Once none is left, the descriptor stops being
// readable, unless the mailbox is busy.
func (m *mailbox[T]) take() (event T, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.queue.Len() == 0 {
		err = syscall.EAGAIN
	} else {
		event = *m.queue.At(0)
		m.queue.Drop()
	}
	if m.raised && m.queue.Len() == 0 && !m.busy.Load() {
		m.raised = false
		m.signal.clear()
	}
	return event, err
}

// withdraw removes the events of an object that is being closed.
func (m *mailbox[T]) withdraw(match func(*T) bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.queue.RemoveAll(match)
}
