package conn

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/rdma"
)

// stage is how far a request has got.
type stage uint8

const (
	fresh     stage = iota
	admitted        // it has waited for its turn, and got it
	queued          // in messages or transfers; nothing is posted
	asked           // a large message that awaits its Grant
	copying         // a large message that is going out in chunks
	committed       // posted at least in part: it runs to its end
	finished
)

// request is the slot of one call. It holds the call's memory from before the
// first post until the last completion, whether or not the caller still waits.
type request struct {
	signal engine.Signal

	op    driver.Opcode // OpSend for a message
	stage stage
	order uint64 // when it was queued
	size  int

	holds    []*mem.Use // those beyond len are spare, and there is always a first
	segments []segment
	cursor   cursor
	source   cursor
	sources  [][]byte // of a message that is copied into frames, or of the segments that are bounced
	leases   []*borrowed
	landings []*rdma.MR
	outcome
	list       *requestList
	prev, next *request
}

// outcome is the part of a request that is cleared for each call.
type outcome struct {
	future       *engine.Future // of an async call
	err          error
	bounce       *bounce // that the segments from firstBounced on pass through
	firstBounced int
	posted       int // work requests not yet completed
	liveIndex    int
	askID        uint64
	operands     [2]uint64
	result       uint64
	batch        bool
	mayFault     bool // some of its memory is not the allocator's
	proofDue     bool // an iWARP write whose trailing read is not posted yet
	doomed       bool // by FailNext
	interrupted  bool // by Close
	orphan       bool // nobody waits on signal: whoever finishes it recycles it
}

// requestCache keeps one request beyond the reach of the garbage collector.
type requestCache struct{ spare atomic.Pointer[request] }

var requestPool = sync.Pool{New: func() any { return &request{holds: []*mem.Use{{}}[:0]} }}

func (c *Conn) newRequest(op driver.Opcode) *request {
	r := c.requests.spare.Swap(nil)
	if r == nil {
		r, _ = requestPool.Get().(*request)
	}
	r.op, r.stage, r.size, r.cursor, r.source, r.outcome = op, fresh, 0, cursor{}, cursor{}, outcome{}
	r.signal.Reset()
	r.signal.OneSided = op != driver.OpSend && c.link == nil
	return r
}

// recycle takes back a request that holds nothing.
func (c *Conn) recycle(r *request) {
	const large = 256 // a connection does not keep the slot of a long list for good
	if cap(r.segments) > large || cap(r.holds) > large || !c.requests.spare.CompareAndSwap(nil, r) {
		requestPool.Put(r)
	}
}

// hold keeps region from being recycled until the request ends. It first waits
// for any abandoned request that it would conflict with.
func (c *Conn) hold(ctx context.Context, r *request, region mem.Local, writes bool) (*mem.Use, error) {
	n := len(r.holds)
	if n == cap(r.holds) || r.holds[:n+1][n] == nil {
		r.holds = append(r.holds, new(mem.Use))[:n]
	}
	u := r.holds[:n+1][n]
	for {
		err := u.Begin(region, writes)
		if err == nil {
			r.holds = r.holds[:n+1]
			return u, r.check(region)
		}
		if !errors.Is(err, mem.ErrConflict) {
			return nil, err
		}
		if err := region.AwaitAbandoned(ctx, c.stopped, writes); err != nil {
			return nil, err
		}
		if err := c.usable(); err != nil {
			return nil, err
		}
	}
}

// check refuses a region that r holds, if its file has been truncated. Found
// later, that could cost the connection.
func (r *request) check(region mem.Local) error {
	if !region.MayFault() {
		return nil
	}
	r.mayFault = true
	return region.CheckMapped()
}

// usable returns the error that a new call would get.
func (c *Conn) usable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.refusal
}

// letGo ends the request's holds on local memory.
func (c *Conn) letGo(r *request) {
	if len(r.landings) > 0 || len(r.sources) > 0 {
		for _, m := range r.landings {
			c.device.releaseLanding(m)
		}
		r.landings, r.sources = emptied(r.landings), emptied(r.sources)
		if r.bounce != nil {
			c.leaveBounce(r.bounce)
			r.bounce = nil
		}
	}
	for _, u := range r.holds {
		u.End()
	}
	r.holds, r.segments = r.holds[:0], r.segments[:0]
}

// emptied keeps a slice's room, and nothing that it pointed to.
func emptied[T any](s []T) []T {
	clear(s)
	return s[:0]
}

// refuse ends a call whose request was never queued.
func (c *Conn) refuse(r *request, err error) error {
	c.letGo(r)
	for _, b := range r.leases {
		b.fail(err)
	}
	r.leases = emptied(r.leases)
	c.recycle(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counters.Errors++
	if c.askedToLeave { // its memory may have failed to register because the runtime is gone
		return ErrClosed
	}
	return err
}

// enqueue makes r one of the connection's live requests, and posts it if it can.
// It returns a future if async is set, and r is then no longer the caller's.
func (c *Conn) enqueue(r *request, list *requestList, async bool) (f *engine.Future) {
	if async {
		f = c.detach(r)
	}
	c.lastOrder++
	r.stage, r.order = queued, c.lastOrder
	c.enlist(r)
	list.push(r)
	if c.failNext && (r.size > 0 || r.op == driver.OpSend) {
		c.failNext, r.doomed = false, true
		c.link.FailNext()
	}
	c.pump()
	return f
}

func (c *Conn) enlist(r *request) {
	r.liveIndex, c.live = len(c.live), append(c.live, r)
}

// detach has r report to a future instead of its caller.
func (c *Conn) detach(r *request) *engine.Future {
	r.future, r.orphan = c.member.NewFuture(&c.mu, r), true
	r.future.SetOneSided(r.signal.OneSided)
	return r.future
}

// await waits for a blocking call's request, and gives the slot back.
func (c *Conn) await(ctx context.Context, r *request) (result uint64, err error) {
	if err = c.member.Wait(ctx, &r.signal); err != nil || r.interrupted {
		if err == nil {
			err = ErrClosed
		}
		c.mu.Lock()
		inFlight := r.stage != finished && !c.withdraw(r, err)
		if inFlight {
			r.Abandon()
			if !r.keepOwnCopy() {
				c.lose(mem.ErrGone)
			}
			r.orphan = true
		}
		c.pump()
		c.unlock()
		if inFlight {
			return 0, engine.InFlight(err)
		}
	}
	result, err = r.result, r.err
	c.recycle(r)
	return result, err
}

// Abandon implements engine.Request.
func (r *request) Abandon() {
	for _, u := range r.holds {
		u.Abandon()
	}
}

// withdraw fails r if that can be done as though it had never been made.
func (c *Conn) withdraw(r *request, err error) bool {
	switch r.stage {
	case queued:
		if r.op == driver.OpSend {
			c.account.Refund(r.size)
		}
	case asked, copying:
		if c.mayBeTaken(r) {
			return false
		}
		c.abortAsk(r)
	default:
		return false
	}
	c.finish(r, err)
	return true
}

// finish ends a live request. The device is done with its memory.
func (c *Conn) finish(r *request, err error) {
	if r.list != nil {
		r.list.remove(r)
	}
	last := len(c.live) - 1
	c.live[r.liveIndex], c.live[last].liveIndex = c.live[last], r.liveIndex
	c.live[last], c.live = nil, c.live[:last]

	for i, b := range r.leases {
		if err != nil {
			b.fail(err)
		}
		if b.users--; b.users == 0 && b.ended {
			c.drained(b)
		}
		r.leases[i] = nil
	}
	c.letGo(r)
	if err != nil {
		r.size = 0
	}
	r.stage, r.err, r.leases = finished, err, r.leases[:0]
	c.counters.count(r)
	if r.future != nil {
		r.future.Resolve(r.size, err)
		r.future = nil
	}
	if r.orphan {
		c.recycle(r)
	} else {
		c.member.Fire(&r.signal)
	}
}

// count adds a finished request to the totals.
func (n *Counters) count(r *request) {
	switch {
	case r.err != nil:
		n.Errors++
	case r.op == driver.OpSend:
		n.Sends++
		n.BytesSent += uint64(r.size)
	case r.op == driver.OpRead:
		n.Reads++
		n.BytesRead += uint64(r.size)
	case r.op == driver.OpWrite:
		n.Writes++
		n.BytesWritten += uint64(r.size)
	default:
		n.Atomics++
	}
}
