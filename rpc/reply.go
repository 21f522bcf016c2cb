package rpc

import (
	"bytes"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
)

// newScratch gives j the room that its method's replies have needed, if the budget has it.
func (j *job) newScratch() []byte {
	size, found := int(j.method.scratch.Load()), false
	if size > rpcwire.Small {
		j.reply, found = j.sc.budget.replies.alloc(size)
	}
	if !found {
		j.reply = inBuffer(min(size, rpcwire.Small))
	}
	return j.reply.bytes[:0]
}

// handled queues the reply of a job that has run. It needs the connection's lock.
func (sc *serverConn) handled(j *job, reply *rpcwire.Frame) {
	sc.unbook(j)
	if sc.cause != nil || reply.Status != rpcwire.OK || sc.out.takesWhole(reply) {
		sc.answer(j, reply)
		return
	}
	j.stage, j.body = replying, body{id: j.id, data: sc.keepReply(j, reply.Data)}
	sc.dropRequest(j)
	sc.out.putBody(&j.body)
}

// keepReply returns data in memory that lasts as long as j.reply. That is never the
// request's, which a client that takes no replies must not keep from the others.
func (sc *serverConn) keepReply(j *job, data []byte) []byte {
	inScratch := j.reply.contains(data)
	if inScratch && 2*len(data) >= len(j.reply.bytes) {
		return data
	}
	var kept store
	var found bool
	budget := &sc.budget.replies
	if !sc.backedUp() {
		kept, found = budget.alloc(len(data))
	}
	switch {
	case found:
		copy(kept.bytes, data)
	case inScratch || j.request.contains(data) || sc.workers.shared == 1: // a handler that runs alone may reuse its slice
		kept = budget.adopt(bytes.Clone(data))
	default:
		kept = budget.adopt(data)
	}
	budget.free(&j.reply)
	j.reply = kept
	return kept.bytes
}

// replySent is called once the last piece of a reply is in its message.
func (sc *serverConn) replySent(id uint16) {
	sc.mu.Lock()
	defer sc.mu.Unlock()
	sc.finish(sc.jobs[id])
	sc.unpark() // the whole reply counted as unsent until now
	sc.startQueuedLocked()
}
