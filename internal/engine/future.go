package engine

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/rdma"
)

// ErrInFlight marks a wait that ended before its request did.
var ErrInFlight = errors.New("the request is still in flight")

// InFlight returns an error that matches both cause and ErrInFlight.
func InFlight(cause error) error { return fmt.Errorf("%w (%w)", cause, ErrInFlight) }

var errZeroFuture = errors.New("verbena: this future belongs to no request: use one that a call returned")

// Request is what a Future stands for.
type Request interface {
	// Abandon notes that a wait was given up. The owner's lock is held.
	Abandon()
}

// Future is the outcome of one request. It has no lock of its own, but shares
// that of whoever resolves it.
type Future struct {
	resolved atomic.Bool
	bytes    int
	err      error
	detail   *Detail

	oneSided bool
	group    *Group
	mu       *sync.Mutex
	request  Request
	waiting  fifo.List[futureWaiter]
	done     chan struct{}
}

// Detail is pollers.Result, for the few requests that report more than a size.
type Detail struct {
	Bytes           int
	Imm             uint32
	HasImm, Written bool
	Prev            uint64
	QPN             uint32
	From            rdma.Endpoint
}

// SetDetail comes before Resolve, under the same lock.
func (f *Future) SetDetail(d Detail) { f.detail = &d }

// Detail is nil unless one was set. It may be called once Wait has succeeded.
func (f *Future) Detail() *Detail { return f.detail }

// NewFuture returns a future that the holder of mu resolves. r may be nil.
func (g *Group) NewFuture(mu *sync.Mutex, r Request) *Future {
	return &Future{group: g, mu: mu, request: r}
}

// SetOneSided sets Signal.OneSided for its waiters. It comes before the future is shared.
func (f *Future) SetOneSided(oneSided bool) { f.oneSided = oneSided }

// Resolved returns a future whose outcome is known already.
func Resolved(bytes int, err error) *Future {
	f := &Future{bytes: bytes, err: err}
	f.resolved.Store(true)
	return f
}

// Resolve sets the outcome and wakes every waiter. The caller holds the owner's
// lock, and calls it once.
func (f *Future) Resolve(bytes int, err error) {
	if f.resolved.Load() {
		panic("verbena: a future was resolved twice")
	}
	f.bytes, f.err, f.request = bytes, err, nil
	f.resolved.Store(true)
	for w := f.waiting.Front(); w != nil; w = f.waiting.Front() {
		w.place.Leave() // first, since once it is fired it may serve another future
		f.group.Fire(&w.signal)
	}
	if f.done != nil {
		close(f.done)
	}
}

// futureWaiter is a call of Wait.
type futureWaiter struct {
	signal Signal
	place  fifo.Link[futureWaiter]
}

var futureWaiters = sync.Pool{New: func() any { return new(futureWaiter) }}

// Wait returns the outcome, or an error that matches ctx's and ErrInFlight.
func (f *Future) Wait(ctx context.Context) (int, error) {
	if f == nil || f.mu == nil && !f.resolved.Load() {
		return 0, errZeroFuture
	}
	if !f.resolved.Load() {
		if err := f.await(ctx); err != nil {
			return 0, InFlight(err)
		}
	}
	return f.bytes, f.err
}

func (f *Future) await(ctx context.Context) error {
	w, _ := futureWaiters.Get().(*futureWaiter)
	defer futureWaiters.Put(w)
	w.signal.Reset()
	w.signal.OneSided = f.oneSided

	f.mu.Lock()
	if f.resolved.Load() {
		f.mu.Unlock()
		return nil
	}
	f.waiting.Push(&w.place, w)
	f.mu.Unlock()

	err := f.group.Wait(ctx, &w.signal)
	if err == nil {
		return nil
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.resolved.Load() {
		return nil
	}
	w.place.Leave()
	if f.request != nil {
		f.request.Abandon()
	}
	return err
}

var closedChannel = func() chan struct{} {
	c := make(chan struct{})
	close(c)
	return c
}()

// Done returns a channel that is closed once Wait would not block.
func (f *Future) Done() <-chan struct{} {
	if f == nil || f.mu == nil || f.resolved.Load() {
		return closedChannel
	}
	f.group.Attend()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.resolved.Load() {
		return closedChannel
	}
	if f.done == nil {
		f.done = make(chan struct{})
	}
	return f.done
}
