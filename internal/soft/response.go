package soft

import (
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/packet"
)

// response is an answer that waits for room on a link.
type response struct {
	kind              packet.Kind
	code              packet.Code
	service           packet.Service
	attempt           uint8
	dest, source, psn uint32

	q      *queuePair // of Data
	life   uint32
	atomic bool
	value  uint64     // of an atomic
	read   driver.SGE // what is left of a read
}

// The most responses that may wait. Acks merge and reads are limited, so only a
// peer that asks without listening gets there.
const (
	maxResponses       = 1 << 10
	maxFabricResponses = 1 << 16
)

// respond queues an answer to h. It returns nil if the link is broken.
func (l *Link) respond(h *packet.Header, kind packet.Kind) *response {
	if n := l.responses.Len(); n >= maxFabricResponses || l.attached && n >= maxResponses {
		l.breach("too many requests whose answers it does not read")
	}
	if l.err != nil {
		return nil
	}
	if !l.responding {
		l.responding = true
		l.schedule(nil)
	}
	r := l.responses.Add()
	r.kind, r.service, r.attempt, r.dest, r.source, r.psn = kind, h.Service, h.Attempt, h.Source, h.Dest, h.PSN
	return r
}

// ack confirms q's requests up to psn.
func (l *Link) ack(q *queuePair, h *packet.Header, psn uint32) {
	if !q.service.Reliable() {
		return
	}
	if q.service == packet.RC && q.ackOn == l && q.ackAt >= l.responses.Head() && l.err == nil {
		r := l.responses.Numbered(q.ackAt)
		r.psn, r.attempt = psn, h.Attempt
	} else if r := l.respond(h, packet.Ack); r != nil {
		r.psn = psn
		q.ackOn, q.ackAt = l, l.responses.Tail()-1
	}
}

// nak refuses h, if its service has answers. The requester heeds only the
// first refusal of an attempt.
func (l *Link) nak(h *packet.Header, code packet.Code) {
	if !h.Service.Reliable() {
		return
	}
	if l.responses.Len() > 0 {
		if last := l.responses.Numbered(l.responses.Tail() - 1); last.kind == packet.Nak && last.dest == h.Source && last.attempt == h.Attempt {
			return
		}
	}
	if r := l.respond(h, packet.Nak); r != nil {
		r.code = code
	}
}
