package conn

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// stage is how far a request has got.
type stage uint8

const (
	fresh     stage = iota
	admitted        // it has waited for its turn, and got it
	queued          // the peer has heard nothing of it
	begun           // a message of which some frames are sent
	asked           // a large message that awaits its Grant
	committed       // it runs to its end
	finished
)

// request is the slot of one call. It holds the call's memory from before the
// first post until the rail is done with it, whether or not the caller still waits.
type request struct {
	conn   *Conn
	signal engine.Signal
	op     rail.Op // of kind Send for any message

	holds  []*mem.Use // those beyond len are spare
	leases []*lease.Borrowed
	outcome
	link fifo.Link[request]
}

// outcome is the part of a request that is cleared for each call.
type outcome struct {
	future      *engine.Future // of an async call
	series      *series        // that it keeps its place in
	into        []byte         // of a receiver that waits
	watch       stopwatch
	liveIndex   int
	stage       stage
	fromDMABuf  bool // some of its memory is one
	pullOnly    bool // a large message that the rail cannot reach
	unposted    bool // a transfer that counts among those that wait
	binding     bool // a write that later requests must follow
	interrupted bool // by Close
	orphan      bool // nobody waits on signal: whoever finishes it recycles it
}

// requests is a connection's live requests.
type requests struct {
	c     *Conn
	live  []*request
	spare atomic.Pointer[request] // is beyond the reach of the garbage collector
}

var requestPool sync.Pool

func (q *requests) count() int { return len(q.live) }

// make needs no mutex.
func (q *requests) make(kind rail.Kind) *request {
	r := q.spare.Swap(nil)
	if r == nil {
		if r, _ = requestPool.Get().(*request); r == nil {
			r = new(request)
			r.op.Done = r.done
		}
		r.conn = q.c
	}
	op := &r.op
	op.Kind, op.Size, op.MayFault, op.Err, op.At, op.Pending, op.Copied = kind, 0, false, nil, rail.Cursor{}, 0, 0
	r.outcome = outcome{}
	r.signal.Reset()
	r.signal.OneSided = kind != rail.Send && q.c.caps.OneSided
	return r
}

// recycle takes back a request that holds nothing.
func (q *requests) recycle(r *request) {
	const large = 16 // an idle connection does not keep the slot of a long list
	if cap(r.op.Segments) > large || cap(r.holds) > large || !q.spare.CompareAndSwap(nil, r) {
		r.conn = nil
		requestPool.Put(r)
	}
}

// enlist makes r live. It returns a future if async is set, and r is then no longer the caller's.
func (q *requests) enlist(r *request, async bool) *engine.Future {
	r.stage, r.liveIndex, q.live = queued, len(q.live), append(q.live, r)
	if async {
		r.future, r.orphan = q.c.group.NewFuture(q.c.mu, r), true
		r.future.SetOneSided(r.signal.OneSided)
	}
	return r.future
}

// withdrawAll fails the requests that match and can still be withdrawn.
func (q *requests) withdrawAll(err error, match func(*request) bool) {
	for _, r := range slices.Clone(q.live) {
		if match(r) {
			r.withdraw(err)
		}
	}
}

// interrupt ends the waits of blocking calls.
func (q *requests) interrupt() {
	for _, r := range q.live {
		if !r.orphan && !r.signal.Fired() {
			r.interrupted = true
			q.c.group.Fire(&r.signal)
		}
	}
}

// failAll follows the closing of the rail.
func (q *requests) failAll(err error) {
	for len(q.live) > 0 {
		q.live[0].finish(err)
	}
}

// hold keeps region from being recycled until r ends. It first waits for any
// abandoned request that r would conflict with.
func (r *request) hold(ctx context.Context, region *mem.Local, writes bool) (*mem.Use, error) {
	c, n := r.conn, len(r.holds)
	if n == cap(r.holds) || r.holds[:n+1][n] == nil {
		r.holds = append(r.holds, new(mem.Use))[:n]
	}
	u := r.holds[:n+1][n]
	for {
		err := u.BeginIn(region, writes, c.caps.Domain)
		if err == nil {
			r.holds = r.holds[:n+1]
			return u, nil
		}
		if !errors.Is(err, mem.ErrConflict) {
			return nil, err
		}
		if err := region.AwaitAbandoned(ctx, c.life.stopped, writes); err != nil {
			return nil, err
		}
		if err := c.usable(); err != nil {
			return nil, err
		}
	}
}

// addSegment adds a region that u holds. It refuses one whose file has been truncated,
// since that could cost the connection if it were found later.
func (r *request) addSegment(region *mem.Local, u *mem.Use, addr uint64, key uint32) error {
	r.putSegment(region, u, addr, key)
	if !region.MayFault() {
		return nil
	}
	r.op.MayFault, r.fromDMABuf = true, r.fromDMABuf || u.IsDMABuf()
	return region.CheckMapped()
}

func (r *request) putSegment(region *mem.Local, u *mem.Use, addr uint64, key uint32) {
	if op := &r.op; region.Len() > 0 {
		op.Segments = append(op.Segments, rail.Segment{})
		s := &op.Segments[len(op.Segments)-1] // filling it in place is much quicker than copying a whole one
		s.Bytes, s.Hold, s.Addr, s.Key = region.Held(), u, addr, key
		op.Size += region.Len()
	}
}

// letGo ends r's holds on local memory.
func (r *request) letGo() {
	op := &r.op
	op.Release()
	for _, u := range r.holds {
		u.End()
	}
	if op.MayFault { // the caller's memory must be free to be collected
		clear(op.Segments)
	}
	r.holds, op.Segments = r.holds[:0], op.Segments[:0]
}

// refuse ends a call whose request was never live. It takes the mutex.
func (r *request) refuse(err error) error {
	c := r.conn
	r.letGo()
	for _, b := range r.leases {
		b.Fail(err)
	}
	clear(r.leases)
	r.leases = r.leases[:0]
	c.requests.recycle(r)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.counters.Errors++
	if c.life.askedToLeave { // its memory may have failed to register because the runtime is gone
		return ErrClosed
	}
	return err
}

// await waits for a blocking call's request, without the mutex, and gives the slot back.
func (r *request) await(ctx context.Context) (result uint64, err error) {
	c := r.conn
	if err = c.group.Wait(ctx, &r.signal); err != nil || r.interrupted {
		if err == nil {
			err = ErrClosed
		}
		if r.leave(err) {
			return 0, engine.InFlight(err)
		}
	}
	result, err = r.op.Result, r.op.Err
	c.requests.recycle(r)
	return result, err
}

// leave reports whether r goes on without its caller.
func (r *request) leave(err error) (inFlight bool) {
	c := r.conn
	c.mu.Lock()
	defer c.unlock()
	if inFlight = r.stage != finished && !r.withdraw(err); inFlight {
		r.Abandon()
		if r.orphan = true; r.op.Kind == rail.Send {
			c.out.keepOwnCopy(r)
		} else {
			c.transfers.bind(r)
		}
	}
	c.pump()
	return inFlight
}

// Abandon implements engine.Request.
func (r *request) Abandon() {
	for _, u := range r.holds {
		u.Abandon()
	}
}

// withdraw fails r if that can be done as though it had never been made.
func (r *request) withdraw(err error) bool {
	if r.stage == committed || r.op.Kind == rail.Send && !r.conn.out.withdraw(r) {
		return false
	}
	r.finish(err)
	return true
}

func (r *request) done(op *rail.Op) { r.finish(op.Err) }

// finish ends a live request. The rail is done with its memory.
func (r *request) finish(err error) {
	c := r.conn
	r.link.Leave()
	if r.unposted {
		c.transfers.forget(r)
	}
	q := &c.requests
	last := len(q.live) - 1
	q.live[r.liveIndex], q.live[last].liveIndex = q.live[last], r.liveIndex
	q.live[last], q.live = nil, q.live[:last]

	for i, b := range r.leases {
		b.Leave(err)
		r.leases[i] = nil
	}
	r.letGo()
	if err != nil {
		r.op.Size, r.op.Result = 0, 0 // or else an atomic would return an earlier one's value
	}
	r.stage, r.op.Err, r.leases = finished, err, r.leases[:0]
	c.counters.count(&r.op)
	r.watch.stop(c, &r.op)
	if r.future != nil {
		r.future.Resolve(r.op.Size, err)
		r.future = nil
	}
	if r.orphan {
		q.recycle(r)
	} else {
		c.group.Fire(&r.signal)
	}
}
