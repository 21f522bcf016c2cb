package soft

import (
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/fifo"
)

// link is a socket that this process dialled. It carries requests to one other, and their answers back.
type link struct {
	conn   *net.UnixConn
	outbox fifo.Queue[*message] // a queue pair adds one, and then waits for its answer
	broken bool
	wake   sync.Cond // for the writer, on the fabric's lock
}

// asker returns the queue pair that waits for m's answer, or nil if that has since failed or been reset.
func (l *link) asker(m *message) *queuePair {
	if q := fabric.queuePairs.objects[m.Source]; q != nil && q.via == l && q.sq.At(0).header == m.header {
		return q
	}
	return nil
}

// deliver gives m to its asker as the answer.
func (l *link) deliver(m *message) {
	if q := l.asker(m); q != nil {
		q.answered(m)
		q.progress()
	}
}

func (l *link) writeRequests() {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	for !l.broken {
		if l.outbox.Len() == 0 {
			l.wake.Wait()
			continue
		}
		m := l.outbox.Pop()
		if l.asker(m) != nil {
			fabric.mu.Unlock()
			if m.write(l.conn, asking) != nil {
				_ = l.conn.CloseRead() // the reader takes the answers that have come, and then breaks the link
			}
			fabric.mu.Lock()
		}
		if !m.reliable() { // it gets no answer
			l.deliver(m)
		}
		m.free()
	}
}

// readAnswers returns when the socket ends, or the peer breaks the protocol.
func (l *link) readAnswers() {
	readMessages(l.conn, answering, func(m *message) {
		fabric.mu.Lock()
		defer fabric.mu.Unlock()
		l.deliver(m)
	})
}

// fail ends the requests that were under way. None is sent again, since the peer may have carried it out.
func (l *link) fail() {
	l.broken = true
	l.wake.Signal()
	for _, q := range fabric.queuePairs.objects {
		switch {
		case q.via != l:
		case q.sq.At(0).reliable():
			q.fail(driver.RetriesExceeded)
		default:
			q.end(driver.Success) // and lost
			q.progress()
		}
	}
}

// answerRequests is the other end of a link. It reads on only once its answer is
// written, so a peer that asks without listening holds up only itself.
func answerRequests(c *net.UnixConn, from driver.GID) {
	readMessages(c, asking, func(m *message) {
		fabric.mu.Lock()
		respond(m, from)
		fabric.mu.Unlock()
		if m.reliable() {
			_ = m.write(c, answering) // what a peer sent before it closed is still to be read
		}
	})
}
