package soft

import (
	"fmt"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
)

// recvQueue holds the posted receives of one queue pair, or is a shared receive queue.
type recvQueue struct {
	slots    slots
	maxSGE   int
	receives fifo.Queue[receive]
	sges     fifo.Queue[driver.SGE]

	shared *domain // of a shared one
	limit  int
}

type receive struct {
	id   uint64
	sges int
}

var (
	errRecvQueueFull = fmt.Errorf("the receive queue is full; poll its completions first: %w", syscall.ENOMEM)
	errTooManySGEs   = invalid("the request has more SGEs than its queue was made for")
	errNotReceiving  = invalid("the queue pair is in the reset state")
	errNoRecvQueue   = invalid("the queue pair has no receive queue of its own")
)

func (pd *domain) NewSRQ(depth, sges int) (driver.SRQ, error) {
	return &recvQueue{slots: slots{depth: depth}, maxSGE: sges, shared: pd}, nil
}

func (q *queuePair) PostRecv(reqs []driver.RecvRequest) (int, error) {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	if q.rq.shared != nil || q.kind == driver.DCInitiator {
		return 0, errNoRecvQueue
	}
	if q.attr.State == driver.StateReset {
		return 0, errNotReceiving
	}
	n, err := q.rq.post(reqs)
	if q.attr.State == driver.StateError {
		q.flushReceives()
	}
	return n, err
}

func (rq *recvQueue) PostRecv(reqs []driver.RecvRequest) (int, error) {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	return rq.post(reqs)
}

func (rq *recvQueue) post(reqs []driver.RecvRequest) (int, error) {
	for i := range reqs {
		r := &reqs[i]
		if len(r.SGEs) > rq.maxSGE {
			return i, errTooManySGEs
		}
		if !rq.slots.take() {
			return i, errRecvQueueFull
		}
		rq.receives.Push(receive{r.ID, len(r.SGEs)})
		for _, s := range r.SGEs {
			rq.sges.Push(s)
		}
	}
	return len(reqs), nil
}

// take removes the oldest receive, which must exist, and appends its SGEs.
func (rq *recvQueue) take(sges []driver.SGE) (id uint64, _ []driver.SGE) {
	r := rq.receives.Pop()
	for range r.sges {
		sges = append(sges, rq.sges.Pop())
	}
	if rq.receives.Len() < rq.limit {
		rq.limit = 0
		rq.shared.device.events.put(driver.Event{Type: driver.EventSRQLimit, SRQ: rq})
	}
	return r.id, sges
}

func (rq *recvQueue) SetLimit(n int) error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	rq.limit = n
	return nil
}

func (rq *recvQueue) Close() error {
	rq.shared.device.events.withdraw(func(e *driver.Event) bool { return e.SRQ == rq })
	return nil
}
