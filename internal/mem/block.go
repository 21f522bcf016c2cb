package mem

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

// A block's generation is counted from that of its current handles. At a
// billion allocations a second, it would take centuries to wrap.
const (
	genFreed = 1 // freed, and not yet recycled
	genNext  = 2 // recycled: the generation of the next allocation
)

// block describes one allocation, and is reused for later ones.
type block struct {
	gen atomic.Uint64 // written under mu

	mu        sync.Mutex
	requests  fifo.List[Use] // those in no index, which spares most requests its cost
	leases    fifo.List[Use] // those that have not been told of a Free
	tenancy   tenancy
	holders   int32         // requests and leases
	abandoned int32         // among them
	changed   chan struct{} // made by a waiter, closed when the generation changes

	attended, abandonedReaders, abandonedWriters index

	// These are set before a handle exists, and stay while anything holds the block.
	data    []byte
	segment *segment // nil for an empty allocation
	span    *span    // if the memory is a slab's
	buffer  *buffer  // if it is the caller's
	home    *cache
	class   class

	counted bool
	trace   *trace
	next    *block // in a cache, or among the spares
}

// extent is a range of addresses.
type extent struct{ start, end uint64 }

func (e extent) overlaps(o extent) bool { return max(e.start, o.start) < min(e.end, o.end) }

// conflict gives an abandoned hold that a new request on e must wait for, or nil.
func (b *block) conflict(e extent, writes bool) *Use {
	if b.abandoned == 0 {
		return nil
	}
	if u := b.abandonedWriters.overlapping(e); u != nil || !writes {
		return u
	}
	return b.abandonedReaders.overlapping(e)
}

// unsettled gives a request or an abandoned lease that holds bytes of e, or nil.
func (b *block) unsettled(e extent) *Use {
	for u := range b.requests.All {
		u.node.Leave()
		b.attended.add(u)
	}
	if u := b.attended.overlapping(e); u != nil {
		return u
	}
	return b.conflict(e, true)
}

// await gives up the lock until the generation changes, or u, if there is one,
// or ctx or stop ends.
func (b *block) await(ctx context.Context, stop <-chan struct{}, u *Use) (changed bool, err error) {
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	var ended chan struct{}
	if u != nil {
		if u.ended == nil {
			u.ended = make(chan struct{})
		}
		ended = u.ended
	}
	woken := b.changed
	b.mu.Unlock()
	defer b.mu.Lock()
	select {
	case <-woken:
		return true, nil
	case <-ended:
		return true, nil
	case <-stop:
		return false, nil
	case <-ctx.Done():
		return false, ctx.Err()
	}
}

func (b *block) wake() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}

// retire disposes of allocation gen, which has been freed and has no holders.
// The caller holds the lock.
func (b *block) retire(gen uint64) {
	if b.buffer != nil {
		b.returnBuffer(gen)
		return
	}
	b.recycle(gen)
}

// recycle runs wholly under the lock, so that the statistics are up to date
// when Settle returns.
func (b *block) recycle(gen uint64) {
	b.home.owner.tracer.forget(b)
	b.gen.Store(gen + genNext)
	b.wake()
	b.home.put(b)
}
