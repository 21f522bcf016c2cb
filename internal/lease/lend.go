package lease

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/mr"
)

// Why a lease ended. Each matches none of the others.
var (
	ErrReleased = errors.New("verbena: the borrower released the lease without Finish, so its bytes may not have come")
	ErrExpired  = errors.New("verbena: the lease expired before the borrower's Finish; give it a longer ttl")
	ErrFailed   = errors.New("verbena: a request through the lease was refused or failed")

	errFailedThere = fmt.Errorf("%w; the borrower's Finish has the cause", ErrFailed)
	errTakenBack   = fmt.Errorf("%w: it was revoked before the borrower's Finish", mem.ErrRevoked)
	errFreed       = fmt.Errorf("%w: it was revoked before the borrower's Finish, because of this: %w", mem.ErrRevoked, mem.ErrFreed)
)

var errZeroLease = errors.New("verbena: this lease was not made by Lend or LendAll")

// Lender is the leases that this side has granted.
type Lender struct {
	host Host
	rail rail.Rail // for Prepare
	caps *rail.Caps
	id   uint64

	holding   map[*Lease]struct{} // every lease that holds memory
	lent      map[uint64]*Lease   // those that the peer may use
	published int                 // how many of holding were ever lent
	next      uint64
	revoking  fifo.List[Lease] // oldest first
	keyWork   fifo.List[Lease] // to be exposed or withdrawn
}

// Init comes first.
func (w *Lender) Init(h Host, r rail.Rail, id uint64) {
	w.host, w.rail, w.caps, w.id = h, r, r.Caps(), id
}

type state uint8

const (
	exposing state = iota
	lent
	revoking    // the borrower has been asked to stop
	withdrawing // it has stopped, and the key is being destroyed
	over
)

// Lease is a peer's access to some bytes.
type Lease struct {
	of     *Lender
	pieces *pieces // nil once it is over
	op     rail.Op // an empty lease never posts it
	token  wire.Token
	ended  *engine.Future

	state     state
	place     fifo.Link[Lease] // in revoking or keyWork
	ready     *engine.Future   // resolved when it leaves exposing
	abandoned bool             // Lend did not wait for that
	published bool             // it has been lent
	freed     atomic.Bool      // perhaps before it was lent
	finished  bool             // by the borrower
	why       error            // it ends, unless it is finished: the first reason
	ttl       time.Duration
	expiry    *time.Timer
	revokedAt time.Duration // on the host's clock
	remote    *remoteAlloc  // if the peer allocated it
}

// Lend opens regions to the peer, end to end. They are not recycled until the lease is over. It does not keep the slice.
// They must all be of heap, unless that is nil.
func (w *Lender) Lend(ctx context.Context, regions []mr.LocalMemoryRegion, heap *mem.Allocator, a mem.Access, ttl time.Duration) (*Lease, error) {
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case len(regions) == 0:
		return nil, fmt.Errorf("%w: the list to lend is empty; give at least one region", mem.ErrOutOfRange)
	case len(regions) > MaxPieces:
		return nil, fmt.Errorf("%w: the list to lend has %d regions, and the limit is %d; join neighbours, or make several leases", mem.ErrOutOfRange, len(regions), MaxPieces)
	case a == 0 || a&^(mem.Read|mem.Write|mem.Atomic) != 0:
		return nil, fmt.Errorf("%w: cannot lend with rights %#x; combine mr.Read, mr.Write and mr.Atomic", mem.ErrAccess, uint8(a))
	case ttl < 0:
		return nil, fmt.Errorf("%w: the lease's ttl is %v; use a positive one, or 0 for no expiry", mem.ErrOutOfRange, ttl)
	case a == mem.Atomic && !w.caps.Atomics:
		return nil, ErrNoAtomics(w.caps.Device)
	}
	l := &Lease{of: w, ttl: ttl}
	if err := l.lend(ctx, regions, heap, a); err != nil {
		return nil, err
	}
	return l, nil
}

// usable is the host's Refusal for a caller without the mutex.
func (w *Lender) usable() error {
	w.caps.Mutex.Lock()
	defer w.caps.Mutex.Unlock()
	return w.host.Refusal()
}

func (l *Lease) lend(ctx context.Context, regions []mr.LocalMemoryRegion, heap *mem.Allocator, a mem.Access) error {
	w := l.of
	if !w.caps.Atomics {
		a &^= mem.Atomic
	}
	if err := w.usable(); err != nil {
		return err
	}
	l.pieces, l.op = newPieces(len(regions)), rail.Op{Kind: rail.Expose, Access: a, Done: l.keyDone}
	l.ended, l.ready = w.caps.Group.NewFuture(w.caps.Mutex, l.pieces), w.caps.Group.NewFuture(w.caps.Mutex, l)
	err := l.pieces.hold(ctx, regions, heap, l)
	if err == nil && l.op.Size > 0 {
		err = w.rail.Prepare(&l.op)
	}
	if err == nil {
		err = w.add(l)
	}
	if err != nil {
		l.op.Release()
		l.pieces.letGo()
		return cmp.Or(w.usable(), err)
	}
	if _, err = l.ready.Wait(ctx); err != nil && l.abandoned {
		return ctx.Err() // the peer never hears of it
	}
	return err
}

func (w *Lender) add(l *Lease) error {
	w.caps.Mutex.Lock()
	defer w.host.Unlock()
	if err := w.host.Refusal(); err != nil {
		return err
	}
	if len(w.holding) == MaxLive {
		return fmt.Errorf("%w: this connection has %d leases, which is the limit; revoke some, or give them a ttl", mem.ErrNoMemory, MaxLive)
	}
	if w.holding == nil {
		w.holding, w.lent = map[*Lease]struct{}{}, map[uint64]*Lease{}
	}
	w.holding[l] = struct{}{}
	w.keyWork.Push(&l.place, l)
	return nil
}

// HasWork reports whether Post has anything to do.
func (w *Lender) HasWork() bool { return !w.keyWork.Empty() }

// Post gives the rail the keys to make or destroy.
func (w *Lender) Post() {
	for w.HasWork() && w.host.Running() {
		l, outcome := w.keyWork.Front(), rail.Finished
		if l.op.Size > 0 {
			outcome = w.host.Post(&l.op)
		}
		if outcome == rail.Full {
			return
		}
		if outcome != rail.Partly {
			l.place.Leave()
		}
		if outcome == rail.Finished {
			l.keyDone(&l.op)
		}
	}
}

func (l *Lease) keyDone(op *rail.Op) {
	w := l.of
	switch {
	case l.state == withdrawing:
		op.Aid = nil
		l.end()
	case !w.host.Running(): // End sees to it
	case op.Err != nil:
		if w.host.Refusal() == nil {
			l.ready.Resolve(0, op.Err)
		}
		l.discard()
	case l.abandoned || w.host.Refusal() != nil:
		l.withdraw()
	default:
		l.publish()
	}
}

// discard ends a lease whose key could not be made.
func (l *Lease) discard() {
	w, aid := l.of, rail.Op{Aid: l.op.Aid}
	l.state, l.op.Aid = withdrawing, nil
	w.host.Go(func() {
		aid.Release()
		w.caps.Mutex.Lock()
		defer w.host.Unlock()
		l.end()
	})
}

// Abandon implements engine.Request.
func (l *Lease) Abandon() { l.abandoned = true }

// publish numbers a lease whose key works. Numbers are given only here, so
// that they have no gaps for the borrower to remember.
func (l *Lease) publish() {
	w := l.of
	l.token = wire.Token{Access: uint8(l.op.Access), Lender: w.id, Lease: w.next, Len: l.op.Size}
	if l.op.Size > 0 {
		l.token.Addr, l.token.Key = l.op.Segments[0].Addr, l.op.Segments[0].Key
	}
	l.state, l.published, w.lent[w.next] = lent, true, l
	w.next++
	w.published++
	l.ready.Resolve(0, nil)
	if l.freed.Load() {
		l.revoke(errFreed)
	} else if l.ttl > 0 {
		l.expiry = time.AfterFunc(l.ttl, func() { l.takeBack(ErrExpired) })
	}
}

// Token returns a new copy of the lease's token. It needs no mutex.
func (l *Lease) Token() []byte { return l.token.Encode() }

// Done is closed when the peer can no longer touch the memory. It takes the mutex.
func (l *Lease) Done() <-chan struct{} { return l.ended.Done() }

// Wait returns why the lease ended, or nil if the borrower finished. If ctx ends
// first, the lease goes on, and counts as an abandoned request on its bytes.
func (l *Lease) Wait(ctx context.Context) error {
	if l == nil || l.of == nil {
		return errZeroLease
	}
	if _, err := l.ended.Wait(ctx); err != nil || l.finished {
		return err
	}
	return l.why
}

// Revoke ends the lease. If ctx ends first, the revocation goes on, and the
// lease counts as an abandoned request on its bytes.
func (l *Lease) Revoke(ctx context.Context) error {
	if l == nil || l.of == nil {
		return errZeroLease
	}
	l.takeBack(errTakenBack)
	_, err := l.ended.Wait(ctx)
	return err
}

// takeBack takes the mutex, and starts the revocation.
func (l *Lease) takeBack(why error) {
	l.of.caps.Mutex.Lock()
	defer l.of.host.Unlock()
	l.revoke(why)
}

// Freed implements mem.Revoker. It takes the mutex, and starts the revocation.
func (l *Lease) Freed() {
	if l.freed.CompareAndSwap(false, true) { // each piece of a pool tells
		l.takeBack(errFreed)
	}
}

// revoke asks the borrower to stop. The key stays good until it has, because a
// refused access would break the rail.
func (l *Lease) revoke(why error) {
	if w := l.of; l.state == lent && w.host.Running() {
		l.state, l.why, l.revokedAt = revoking, cmp.Or(w.host.Refusal(), why), w.host.Age()
		w.revoking.Push(&l.place, l)
		w.host.Tell(wire.Frame{Kind: wire.Revoke, ID: l.token.Lease})
	}
}

// Revoking returns when the oldest revocation began that the peer has not answered, if there is one.
func (w *Lender) Revoking() (since time.Duration, ok bool) {
	if w.revoking.Empty() {
		return 0, false
	}
	return w.revoking.Front().revokedAt, true
}

// ReleasedArrived reports whether it answers a revocation.
func (w *Lender) ReleasedArrived(number uint64, why wire.Verdict) (awaited bool) {
	l := w.lent[number]
	if l == nil {
		return false
	}
	awaited = l.place.Leave()
	delete(w.lent, number)
	if l.finished = why&wire.Finished != 0; why&wire.Failed != 0 {
		l.why = cmp.Or(l.why, w.host.Refusal(), errFailedThere) // this side's Close fails the requests that wait
	} else {
		l.why = cmp.Or(l.why, ErrReleased)
	}
	if l.remote != nil {
		l.remote.released(l, why)
	}
	l.withdraw()
	return awaited
}

func (l *Lease) withdraw() {
	l.state, l.op.Kind = withdrawing, rail.Withdraw
	l.of.keyWork.Push(&l.place, l)
}

// end gives the memory back. The lease's key is gone.
func (l *Lease) end() {
	w := l.of
	if l.state = over; l.expiry != nil {
		l.expiry.Stop()
	}
	if delete(w.holding, l); l.published {
		w.published--
	}
	l.pieces.letGo()
	if l.pieces, l.op.Segments = nil, nil; l.remote != nil {
		l.remote.leaseEnded()
	}
	l.ended.Resolve(0, nil)
}

// Count is how many leases were lent and have not ended.
func (w *Lender) Count() int { return w.published }

// Stop fails the calls of Lend that still wait.
func (w *Lender) Stop(refusal error) {
	for l := range w.holding {
		if l.state == exposing {
			l.ready.Resolve(0, refusal)
		}
	}
}

// DestroyKeys follows the closing of the rail. It takes the mutex.
func (w *Lender) DestroyKeys() {
	w.caps.Mutex.Lock()
	leases := slices.Collect(maps.Keys(w.holding))
	w.caps.Mutex.Unlock()
	for _, l := range leases {
		l.op.Release()
	}
}

// End follows that, and ends every lease.
func (w *Lender) End() {
	for l := range w.holding {
		l.why = cmp.Or(l.why, w.host.Refusal())
		l.place.Leave()
		l.end()
	}
	w.holding, w.lent = nil, nil
}
