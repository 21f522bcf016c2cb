package mem

import (
	"context"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/guard"
)

// Local names bytes of one allocation. It is live while its generation is the
// block's.
type Local struct {
	b   *block
	gen uint64
	p   *byte
	n   int
}

func newLocal(b *block, n int) Local {
	return Local{b: b, gen: b.gen.Load(), p: unsafe.SliceData(b.data), n: n}
}

func address(buf []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(buf))) }

func (r Local) live() bool { return r.b != nil && r.b.gen.Load() == r.gen }

func (r Local) bytes() []byte { return unsafe.Slice(r.p, r.n) }

func (r Local) extent() extent { return extent{r.Addr(), r.Addr() + uint64(r.n)} }

// lock takes the block's lock, unless r is not live.
func (r Local) lock() error {
	if r.b == nil {
		return errZeroLocal
	}
	r.b.mu.Lock()
	if r.b.gen.Load() != r.gen {
		r.b.mu.Unlock()
		return ErrFreed
	}
	return nil
}

// Bytes is nil after Free, and for a dma-buf.
func (r Local) Bytes() []byte {
	if !r.live() || r.b.isDMABuf() {
		return nil
	}
	return r.bytes()
}

// Held is Bytes for a region that a Use holds, and so works also after Free.
func (r *Local) Held() []byte { return unsafe.Slice(r.p, r.n) }

// IsOf reports whether a made the region, which a Use holds.
func (r *Local) IsOf(a *Allocator) bool { return r.b.home.owner == a }

// Len is the size in bytes, also after Free.
func (r Local) Len() int { return r.n }

// Addr is the address of the first byte. It means something only under a Use.
func (r Local) Addr() uint64 { return uint64(uintptr(unsafe.Pointer(r.p))) }

// Slice names n bytes from off.
func (r Local) Slice(off, n int) (Local, error) {
	switch {
	case r.b == nil:
		return Local{}, errZeroLocal
	case !r.live():
		return Local{}, ErrFreed
	case !within(off, n, r.n):
		return Local{}, sliceError(off, n, r.n)
	}
	if off < r.n { // a pointer may not go past the end of a Go object
		r.p = &r.bytes()[off]
	}
	r.n = n
	return r, nil
}

// CopyTo copies as many bytes as fit into dst, after the checks of a Begin that reads.
func (r Local) CopyTo(dst []byte) (int, error) {
	if err := r.lock(); err != nil {
		return 0, err
	}
	defer r.b.mu.Unlock()
	if r.b.conflict(r.extent(), false) != nil {
		return 0, ErrConflict
	}
	if !r.MayFault() {
		return copy(dst, r.bytes()), nil
	}
	if r.b.isDMABuf() {
		return 0, errNoBytes
	}
	if !guard.Copy(dst, r.bytes()) {
		return 0, ErrGone
	}
	return min(len(dst), r.n), nil
}

// Adopt makes a region from AllocInternal the application's: counted, and traced.
func (r Local) Adopt() {
	if r.lock() != nil {
		return
	}
	if b := r.b; !b.counted {
		b.counted = true
		b.home.count(1)
		b.home.owner.tracer.record(b, r.n)
	}
	r.b.mu.Unlock()
}

// Free makes every handle to the allocation stale and tells its leases. The
// last holder recycles it.
func (r Local) Free() error {
	if err := r.lock(); err != nil {
		return err
	}
	b := r.b
	if b.holders == 0 {
		b.retire(r.gen)
		b.mu.Unlock()
		return nil
	}
	b.gen.Store(r.gen + genFreed)
	b.wake()
	for b.gen.Load() == r.gen+genFreed && !b.leases.Empty() {
		lease := b.leases.Front()
		revoker := lease.revoker
		lease.node.Leave()
		if revoker != nil {
			b.mu.Unlock()
			revoker.Freed()
			b.mu.Lock()
		}
	}
	b.mu.Unlock()
	return nil
}

// Settle waits until no request and no abandoned lease holds any of r's bytes.
// After Free it waits until the whole allocation has been recycled.
func (r Local) Settle(ctx context.Context) error {
	b := r.b
	if b == nil {
		return errZeroLocal
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for r.live() {
		u := b.unsettled(r.extent())
		if u == nil {
			return nil
		}
		if _, err := b.await(ctx, nil, u); err != nil {
			return err
		}
	}
	for b.gen.Load() == r.gen+genFreed {
		if _, err := b.await(ctx, nil, nil); err != nil {
			return err
		}
	}
	if b.buffer != nil {
		return b.buffer.err
	}
	return nil
}

// AwaitAbandoned waits until Begin would not give ErrConflict, or stop is closed.
func (r Local) AwaitAbandoned(ctx context.Context, stop <-chan struct{}, writes bool) error {
	b := r.b
	if b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	for r.live() {
		u := b.conflict(r.extent(), writes)
		if u == nil {
			break
		}
		if changed, err := b.await(ctx, stop, u); !changed {
			return err
		}
	}
	return nil
}
