package rpc

import (
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/mem"
)

// budget divides a runtime's MaxMemory among a server's uses of it, and leaves
// some to the handlers.
type budget struct {
	conns int // that use it, under the server's lock

	// Requests that handlers make have a part of their own, since those that hold
	// the first part may be waiting for them.
	direct, nested requestBudget
	replies        replyBudget
}

func newBudget(heap *mem.Allocator) *budget {
	limit := heap.Limit()
	return &budget{
		direct:  requestBudget{heap: heap, share: limit / 2, wake: make(chan struct{}, 1)},
		nested:  requestBudget{heap: heap, share: limit / 2, wake: make(chan struct{}, 1)},
		replies: replyBudget{heap: heap, share: int64(limit / 4)},
	}
}

// replyBudget counts scratch space and unsent replies. Nothing waits for it: a reply
// for which it has no room is sent from where the handler left it.
type replyBudget struct {
	heap  *mem.Allocator
	share int64
	used  atomic.Int64
	// promised is what the running handlers are expected to need.
	promised atomic.Int64
}

func (b *replyBudget) spent() bool { return b.used.Load() >= b.share }

func (b *replyBudget) spokenFor() bool { return b.used.Load()+b.promised.Load() >= b.share }

func (b *replyBudget) alloc(n int) (store, bool) {
	if b.used.Add(int64(n)) <= b.share {
		if region, err := b.heap.AllocInternal(n); err == nil {
			return inRegion(region), true
		}
	}
	b.used.Add(-int64(n))
	return store{}, false
}

// adopt counts bytes of the handler's, which are kept until they have been sent.
func (b *replyBudget) adopt(data []byte) store {
	b.used.Add(int64(len(data)))
	return store{bytes: data}
}

func (b *replyBudget) free(s *store) {
	if s.buffer == nil && s.bytes != nil {
		b.used.Add(-int64(len(s.bytes)))
	}
	s.free()
}
