package soft

import (
	"cmp"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
)

// requester is the sending half of a queue pair. Only its oldest request is ever under way.
type requester struct {
	sendSlots  *slots
	sq         fifo.Queue[request]
	unreported uint64 // slots that the next completion frees

	// These are of the oldest request.
	via                 *link // while it waits for an answer
	retries, rnrRetries uint8
	backingOff          bool
	timer               *time.Timer
}

const retryForever = 7

func nextPSN(psn uint32) uint32 { return (psn + 1) & max24 }

// progress runs requests until one has to wait.
func (q *queuePair) progress() {
	for q.sq.Len() > 0 && q.via == nil && !q.backingOff {
		switch r := q.sq.At(0); {
		case r.status != driver.Success:
			q.end(r.status)
		case !r.local():
			q.transmit(r)
		case r.Op == driver.OpBind && q.bind(r), r.Op == driver.OpInvalidate && q.invalidate(r.Key):
			q.end(driver.Success)
		default:
			q.end(driver.BindError)
		}
	}
}

// transmit gives r to the peer. One in this process answers at once.
func (q *queuePair) transmit(r *request) {
	m := newMessage()
	switch {
	case !q.gather(r, m):
		q.end(driver.LocalProtectionError)
	case r.to == portGID():
		if respond(m, r.to); q.sq.Len() > 0 { // or it was its own peer, and has failed
			q.answered(m)
		}
	case fabric.network.send(q, m, r.to):
		return
	default:
		m.Status = unheard
		q.answered(m)
	}
	m.free()
}

// gather makes a message of r, if its keys allow that and its bytes are still there.
func (q *queuePair) gather(r *request, m *message) bool {
	switch m.header = r.header; {
	case r.Flags&driver.Inline != 0:
		copy(m.makeRoom(), r.inline[:])
	case !r.fetches():
		return q.transfer(r.sges[:], 0, m.makeRoom(), localRead)
	}
	return true
}

// answered takes the answer to the oldest request.
func (q *queuePair) answered(m *message) {
	const patientTimeout = 14 // stands in for 0, which never gives up
	q.via = nil
	switch a := &q.attr; {
	case !m.reliable():
		q.end(driver.Success)
	case m.Status == unheard && (q.retries < a.Retries || a.Timeout == 0):
		q.retries++
		q.backOff(driver.AckTime(cmp.Or(a.Timeout, patientTimeout)))
	case m.Status == notReady && (q.rnrRetries < a.RNRRetries || a.RNRRetries == retryForever):
		q.retries = 0
		q.rnrRetries++
		q.backOff(driver.RNRTime(m.RNRTimer))
	case m.hasData(answering) && !q.transfer(q.sq.At(0).sges[:], 0, m.data, driver.LocalWrite):
		q.end(driver.LocalProtectionError)
	default:
		q.end(m.Status)
	}
}

func (q *queuePair) backOff(delay time.Duration) {
	q.backingOff = true
	if q.timer == nil {
		q.timer = time.AfterFunc(delay, q.resume)
	} else {
		q.timer.Reset(delay)
	}
}

func (q *queuePair) resume() {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	q.backingOff = false
	q.progress()
}

// end completes the oldest request. A failure flushes the others.
func (q *queuePair) end(status driver.Status) {
	switch {
	case status == driver.Success:
		if !q.complete(status) {
			q.overran()
		}
	case q.sq.At(0).reliable():
		q.fail(status)
	default:
		q.attr.State = driver.StateSQError
		q.flushSends(status)
	}
}

// complete removes the oldest request, and reports false if its completion was lost.
func (q *queuePair) complete(status driver.Status) bool {
	defer q.dropRequest()
	r := q.sq.At(0)
	c := driver.Completion{ID: r.id, QPN: q.number, Status: status}
	if q.unreported++; status == driver.Success {
		if r.Flags&driver.Signaled == 0 {
			return true
		}
		c.Op, c.Bytes = operations[r.Op].did, r.Length
	}
	frees := q.unreported
	q.unreported = 0
	return q.sendCQ.add(&c, q.sendSlots, frees, false)
}

// dropRequest forgets the oldest request. An answer to it that is under way will be ignored.
func (q *queuePair) dropRequest() {
	q.sq.Drop()
	q.via, q.retries, q.rnrRetries, q.backingOff = nil, 0, 0, false
	if q.timer != nil {
		q.timer.Stop()
	}
}

// flushSends ends every request; the oldest gets status.
func (q *queuePair) flushSends(status driver.Status) {
	for ; q.sq.Len() > 0; status = driver.Flushed {
		q.complete(status)
	}
}
