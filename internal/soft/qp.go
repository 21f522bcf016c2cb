package soft

import "github.com/verbena-rdma/verbena/internal/driver"

type queuePair struct {
	domain         *domain
	number         uint32
	kind           driver.QPType
	capacity       driver.Capacity
	dcKey          uint64
	sendCQ, recvCQ *completionQueue

	attr driver.QPAttr
	rq   *recvQueue // its own, or a shared one
	requester
}

func (pd *domain) NewQP(cfg driver.QPConfig) (driver.QP, error) {
	c := cfg.Capacity
	q := &queuePair{domain: pd, kind: cfg.Type, capacity: c, dcKey: cfg.DCKey}
	q.sendCQ, _ = cfg.SendCQ.(*completionQueue)
	q.recvCQ, _ = cfg.RecvCQ.(*completionQueue)
	q.rq, _ = cfg.SRQ.(*recvQueue)
	switch {
	case c.Inline > maxInline:
		return nil, invalid("the inline size is %d, outside 0 to %d", c.Inline, maxInline)
	case q.rq != nil && q.rq.shared != pd:
		return nil, invalid("the shared receive queue belongs to another protection domain")
	}
	q.emptyQueues()
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	var err error
	if q.number, err = fabric.queuePairs.add(q); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *queuePair) connected() bool { return q.kind == driver.RC || q.kind == driver.UC }

func (q *queuePair) Number() uint32 {
	if q.kind == driver.DCTarget {
		fabric.mu.Lock()
		defer fabric.mu.Unlock()
		if q.attr.State < driver.StateRTR {
			return 0
		}
	}
	return q.number
}

func (q *queuePair) Capacity() driver.Capacity { return q.capacity }

func (q *queuePair) Query() (driver.QPAttr, error) {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	return q.attr, nil
}

func (q *queuePair) raise(t driver.EventType) {
	q.domain.device.events.put(driver.Event{Type: t, QP: q})
}

// fail moves to the error state. The oldest request completes with status, and everything else is flushed.
func (q *queuePair) fail(status driver.Status) {
	first := q.attr.State != driver.StateError
	q.attr.State = driver.StateError
	q.flushSends(status)
	q.flushReceives()
	if first && q.rq.shared != nil {
		q.raise(driver.EventLastRequestReached)
	}
}

// overran fails a queue pair that has lost a completion.
func (q *queuePair) overran() {
	if q.attr.State != driver.StateError {
		q.raise(driver.EventQPFatal)
		q.fail(driver.Flushed)
	}
}

// reset discards all work without completing it.
func (q *queuePair) reset() {
	q.sendCQ.erase(q.number)
	q.recvCQ.erase(q.number)
	q.emptyQueues()
	q.attr = driver.QPAttr{}
}

// emptyQueues frees every slot of the queue pair's own.
func (q *queuePair) emptyQueues() {
	for q.sq.Len() > 0 {
		q.dropRequest()
	}
	q.sendSlots, q.unreported = &slots{depth: q.capacity.SendDepth}, 0
	if q.rq == nil || q.rq.shared == nil {
		q.rq = &recvQueue{slots: slots{depth: q.capacity.RecvDepth}, maxSGE: q.capacity.RecvSGE}
	}
}

func (q *queuePair) Close() error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	q.reset()
	delete(fabric.queuePairs.objects, q.number)
	q.domain.device.events.withdraw(func(e *driver.Event) bool { return e.QP == q })
	return nil
}
