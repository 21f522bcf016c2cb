package conn

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// maxAllocAsks is how many AllocAsk frames may be unanswered at once.
const maxAllocAsks = 32

// maxPeerAllocs keeps a peer's tiny allocations from using up this side's leases.
const maxPeerAllocs = 16384

// remoteAllocs is both sides of AllocRemote.
type remoteAllocs struct {
	allocTurns chan struct{} // one for each unanswered AllocAsk of ours
	allocCalls map[uint64]*allocCall
	nextAlloc  uint64

	allocsServing int
	peerAllocs    int
	peerHolds     int64
	peerReleased  int64             // of that, what is free once its keys are destroyed
	allocsWaiting []wire.Frame      // for that
	claimable     map[uint64]*Lease // those whose memory outlives them
}

type allocCall struct {
	answered  *engine.Future
	size      int
	region    mem.Remote
	abandoned bool
}

// Abandon implements engine.Request.
func (a *allocCall) Abandon() { a.abandoned = true }

// remoteAlloc is memory that the peer allocated here.
type remoteAlloc struct {
	region   mem.Local
	kept     bool // in claimable
	claimers int
	released bool // counted in peerReleased
	gone     bool // freed, or handed to the application
}

// AllocRemote allocates n zeroed bytes in the peer's memory, which last as long as their lease.
func (c *Conn) AllocRemote(ctx context.Context, n int) (mem.Remote, error) {
	if err := ctx.Err(); err != nil {
		return mem.Remote{}, err
	}
	if n < 0 {
		return mem.Remote{}, fmt.Errorf("%w: cannot allocate %d bytes; the size must not be negative", mem.ErrOutOfRange, n)
	}
	select {
	case c.allocTurns <- struct{}{}:
	case <-c.stopped:
	case <-ctx.Done():
		return mem.Remote{}, ctx.Err()
	}
	c.mu.Lock()
	if err := c.refusal; err != nil {
		c.mu.Unlock()
		return mem.Remote{}, err
	}
	call := &allocCall{size: n}
	call.answered = c.member.NewFuture(&c.mu, call)
	if c.allocCalls == nil {
		c.allocCalls = map[uint64]*allocCall{}
	}
	c.allocCalls[c.nextAlloc] = call
	c.tell(wire.Frame{Kind: wire.AllocAsk, ID: c.nextAlloc, Size: uint64(n)})
	c.nextAlloc++
	c.pump()
	c.unlock()
	if _, err := call.answered.Wait(ctx); err != nil {
		return mem.Remote{}, err
	}
	return call.region, nil
}

var allocRefusals = map[wire.Verdict]error{
	wire.NotAllowed: fmt.Errorf("%w, %w: the peer refuses AllocRemote; set its Config.RemoteAllocLimit", mem.ErrAccess, mem.ErrNoMemory),
	wire.OverLimit:  fmt.Errorf("%w: this would pass the peer's Config.RemoteAllocLimit, or %d regions; release some, or raise the limit", mem.ErrNoMemory, maxPeerAllocs),
	wire.NoMemory:   fmt.Errorf("%w: the peer could not allocate or pin it; raise its Config.MaxMemory or ulimit -l", mem.ErrNoMemory),
}

func (c *Conn) allocReplyArrived(f *wire.Frame) error {
	call := c.allocCalls[f.ID]
	if call == nil {
		if c.state == open {
			return errors.New("it answered an AllocAsk that was not sent")
		}
		return nil
	}
	err := allocRefusals[f.Verdict]
	if err == nil {
		t, bad := wire.DecodeToken(f.Data)
		if bad != nil || t.Lender != c.peerID || t.Len != call.size {
			return errors.New("it answered an AllocAsk with a bad token")
		}
		if call.abandoned {
			c.giveUp(t.Lease)
		} else {
			call.region, err = c.borrow(t)
		}
	}
	delete(c.allocCalls, f.ID)
	<-c.allocTurns
	call.answered.Resolve(0, err)
	return nil
}

func (c *Conn) refuseAllocCalls() {
	for _, call := range c.allocCalls {
		call.answered.Resolve(0, c.refusal)
	}
	c.allocCalls = nil
}

func (c *Conn) allocAskArrived(f *wire.Frame) error {
	if c.allocsServing+len(c.allocsWaiting) == maxAllocAsks {
		return fmt.Errorf("it has more than %d AllocAsk frames unanswered", maxAllocAsks)
	}
	c.considerAlloc(f)
	return nil
}

func (c *Conn) considerAlloc(f *wire.Frame) {
	reply := wire.Frame{Kind: wire.AllocReply, ID: f.ID}
	switch limit := c.env.cfg.RemoteAllocLimit; {
	case c.state != open: // our Close answers it
	case limit == 0:
		reply.Verdict = wire.NotAllowed
		c.tell(reply)
	case f.Size > uint64(limit-c.peerHolds+c.peerReleased), c.peerAllocs == maxPeerAllocs:
		reply.Verdict = wire.OverLimit
		c.tell(reply)
	case f.Size > uint64(limit-c.peerHolds):
		c.allocsWaiting = append(c.allocsWaiting, wire.Frame{ID: f.ID, Size: f.Size})
	default:
		size := int(f.Size)
		c.peerHolds += int64(size)
		c.peerAllocs++
		c.allocsServing++
		c.helpers.Go(func() { c.serveAlloc(reply, size) })
	}
}

func (c *Conn) serveAlloc(reply wire.Frame, size int) {
	region, err := c.env.Heap.AllocInternal(size)
	l := &Lease{conn: c}
	if err == nil {
		clear(region.Bytes())
		l.remote = &remoteAlloc{region: region}
		_, err = c.lend(context.Background(), l, region, mem.Read|mem.Write|mem.Atomic)
	}
	c.mu.Lock()
	defer c.unlock()
	c.allocsServing--
	switch {
	case err == nil:
		reply.Data = l.Token()
	case l.remote == nil:
		reply.Verdict = wire.NoMemory
		c.refundPeer(size)
	default:
		reply.Verdict = wire.NoMemory
		if _, held := c.holding[l]; !held {
			c.freeRemote(l.remote)
		}
	}
	if c.state == open {
		c.tell(reply)
		c.pump()
	}
}

func (c *Conn) refundPeer(size int) {
	c.peerHolds -= int64(size)
	c.peerAllocs--
}

func (c *Conn) freeRemote(a *remoteAlloc) {
	if !a.gone {
		a.gone = true
		c.refundPeer(a.region.Len())
		_ = a.region.Free() // its lease no longer holds it, so nothing calls back
	}
}

// remoteReleased lets the peer ask at once for bytes that it did not hand over, as
// it cannot know when their key has been destroyed.
func (c *Conn) remoteReleased(l *Lease, why wire.Verdict) {
	if a := l.remote; why == wire.HandedOver {
		c.keepForClaim(l)
	} else if !a.kept {
		a.released = true
		c.peerReleased += int64(a.region.Len())
	}
}

func (c *Conn) keepForClaim(l *Lease) {
	if c.claimable == nil {
		c.claimable = map[uint64]*Lease{}
	}
	c.claimable[l.token.Lease], l.remote.kept = l, true
}

// keepUnreleased keeps the peer's allocations beyond the connection's end, since
// their tokens may be in messages that wait to be received.
func (c *Conn) keepUnreleased() {
	for _, l := range c.lent {
		if l.remote != nil {
			c.keepForClaim(l)
		}
	}
}

func (c *Conn) remoteLeaseEnded(l *Lease) {
	a := l.remote
	if !a.kept {
		c.freeRemote(a)
	}
	if a.released {
		c.peerReleased -= int64(a.region.Len())
		waiting := c.allocsWaiting
		c.allocsWaiting = nil
		for i := range waiting {
			c.considerAlloc(&waiting[i])
		}
	}
}

// dropClaims frees what nobody is claiming, once the connection has ended.
func (c *Conn) dropClaims() {
	for _, l := range c.claimable {
		if l.remote.claimers == 0 {
			c.freeRemote(l.remote)
		}
	}
	c.claimable = nil
}

// Claim ends the lease of memory that the peer allocated, and returns the bytes
// that the token names, for the caller to free. If ctx ends first, the bytes are
// kept for another Claim until Close.
func (c *Conn) Claim(ctx context.Context, token []byte) (mem.Local, error) {
	if err := ctx.Err(); err != nil {
		return mem.Local{}, err
	}
	t, err := decodeToken(token, c.id, "it does not name memory on this side of this connection; Claim it at the peer of the AllocRemote")
	if err != nil {
		return mem.Local{}, err
	}
	l, region, err := c.beginClaim(t)
	if err != nil {
		return mem.Local{}, err
	}
	_, err = l.ended.Wait(ctx)

	c.mu.Lock()
	defer c.mu.Unlock()
	a := l.remote
	a.claimers--
	if l.state != over {
		return mem.Local{}, err
	}
	if a.gone {
		return mem.Local{}, errClaimed
	}
	a.gone = true
	c.refundPeer(a.region.Len())
	delete(c.claimable, t.Lease)
	c.releaseIfDrained()
	region.Adopt()
	return region, nil
}

var errClaimed = fmt.Errorf("%w: its memory was released or claimed already", mem.ErrRevoked)

func (c *Conn) beginClaim(t wire.Token) (*Lease, mem.Local, error) {
	c.mu.Lock()
	defer c.unlock()
	l := c.claimable[t.Lease]
	if l == nil {
		l = c.lent[t.Lease]
	}
	switch {
	case c.askedToLeave:
		return nil, mem.Local{}, ErrClosed
	case l == nil:
		return nil, mem.Local{}, errClaimed
	case l.remote == nil:
		return nil, mem.Local{}, fmt.Errorf("%w: it comes from Lend, not from the peer's AllocRemote; use the lease's Revoke", mem.ErrBadToken)
	}
	region, err := l.remote.region.Slice(int(t.Addr-l.token.Addr), t.Len)
	if err != nil {
		return nil, mem.Local{}, fmt.Errorf("%w: it names bytes outside its lease", mem.ErrBadToken)
	}
	c.keepForClaim(l)
	l.remote.claimers++
	c.revoke(l)
	c.pump()
	return l, region, nil
}
