package conn

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// lender is the leases that this side has granted.
type lender struct {
	holding   map[*Lease]struct{} // every lease that holds memory
	lent      map[uint64]*Lease   // those that the peer may use
	published int                 // how many of holding were ever lent
	nextLease uint64
	revoking  fifo.Queue[*Lease] // oldest first

	keyWork      fifo.Queue[*Lease] // windows to bind or invalidate
	spareWindows []*window
}

type leaseState uint8

const (
	binding leaseState = iota
	lent
	revoking // the borrower has been asked to stop
	retiring // it has stopped, and the key is being destroyed
	over
)

// Lease is a peer's access to some bytes.
type Lease struct {
	conn  *Conn
	hold  mem.Use
	token wire.Token
	ended *engine.Future

	// Its key is a window over a parent region, or a registration of its own. An
	// empty lease has neither.
	window       *window
	parent, own  *rdma.MR
	deviceAccess rdma.Access

	state     leaseState
	ready     *engine.Future // resolved when it leaves binding
	abandoned bool           // Lend did not wait for that
	published bool           // it has been lent
	freed     bool           // before it was lent
	ttl       time.Duration
	expiry    *time.Timer
	revokedAt time.Duration // on the connection's pulse
	remote    *remoteAlloc  // if the peer allocated it
}

// Lend opens region to the peer. The memory is not recycled until the lease is over.
func (c *Conn) Lend(ctx context.Context, region mem.Local, a mem.Access, ttl time.Duration) (*Lease, error) {
	switch {
	case ctx.Err() != nil:
		return nil, ctx.Err()
	case a == 0 || a&^(mem.Read|mem.Write|mem.Atomic) != 0:
		return nil, fmt.Errorf("%w: cannot lend with rights %#x; combine mr.Read, mr.Write and mr.Atomic", mem.ErrAccess, uint8(a))
	case ttl < 0:
		return nil, fmt.Errorf("%w: the lease's ttl is %v; use a positive one, or 0 for no expiry", mem.ErrOutOfRange, ttl)
	case a == mem.Atomic && !c.device.hasAtomics():
		return nil, c.errNoAtomics()
	}
	return c.lend(ctx, &Lease{conn: c, ttl: ttl}, region, a)
}

func (c *Conn) lend(ctx context.Context, l *Lease, region mem.Local, a mem.Access) (*Lease, error) {
	if !c.device.hasAtomics() {
		a &^= mem.Atomic
	}
	writes := a != mem.Read
	if err := c.usable(); err != nil {
		return nil, err
	}
	// The peer's access is a new request like any other.
	if err := region.AwaitAbandoned(ctx, c.stopped, writes); err != nil {
		return nil, err
	}
	if err := l.hold.BeginLease(region, writes, l); err != nil {
		return nil, err
	}
	l.token = wire.Token{Access: uint8(a), Lender: c.id, Addr: region.Addr(), Len: region.Len()}
	l.ended, l.ready = c.member.NewFuture(&c.mu, &l.hold), c.member.NewFuture(&c.mu, l)
	err := region.CheckMapped()
	if err == nil {
		err = explainLend(c.makeKey(l, a))
	}
	if err == nil {
		if l.parent != nil && !region.MayFault() {
			c.trust(l.parent.LocalKey())
		}
		err = c.addLease(l)
	}
	if err != nil {
		l.destroyKey()
		l.hold.End()
		return nil, cmp.Or(c.usable(), err)
	}
	if _, err := l.ready.Wait(ctx); err != nil {
		if l.abandoned {
			err = ctx.Err() // the peer never hears of it
		}
		return nil, err
	}
	return l, nil
}

func (c *Conn) addLease(l *Lease) error {
	c.mu.Lock()
	defer c.unlock()
	if c.refusal != nil {
		return c.refusal
	}
	if len(c.holding) == lease.MaxLive {
		return fmt.Errorf("%w: this connection has %d leases, which is the limit; revoke some, or give them a ttl", mem.ErrNoMemory, lease.MaxLive)
	}
	if c.holding == nil {
		c.holding, c.lent = map[*Lease]struct{}{}, map[uint64]*Lease{}
	}
	c.holding[l] = struct{}{}
	if l.window == nil {
		c.publish(l)
	} else {
		c.keyWork.Push(l)
	}
	c.pump()
	return nil
}

// Abandon implements engine.Request.
func (l *Lease) Abandon() { l.abandoned = true }

// publish numbers a lease whose key works. Numbers are given only here, so
// that they have no gaps for the borrower to remember.
func (c *Conn) publish(l *Lease) {
	if l.abandoned || c.state != open {
		c.retireKey(l)
		return
	}
	l.state, l.token.Lease = lent, c.nextLease
	c.nextLease++
	l.published = true
	c.published++
	c.lent[l.token.Lease] = l
	l.ready.Resolve(0, nil)
	if l.freed {
		c.revoke(l)
	} else if l.ttl > 0 {
		l.expiry = time.AfterFunc(l.ttl, l.Freed)
	}
}

// Token returns a new copy of the lease's token.
func (l *Lease) Token() []byte { return l.token.Encode() }

// Done is closed when the peer can no longer touch the memory.
func (l *Lease) Done() <-chan struct{} { return l.ended.Done() }

// Revoke ends the lease. If ctx ends first, the revocation goes on, and the
// lease counts as an abandoned request on its bytes.
func (l *Lease) Revoke(ctx context.Context) error {
	if l == nil || l.conn == nil {
		return errors.New("verbena: this lease was not made by Lend")
	}
	l.Freed()
	_, err := l.ended.Wait(ctx)
	return err
}

// Freed implements mem.Revoker. It starts the revocation.
func (l *Lease) Freed() {
	c := l.conn
	c.mu.Lock()
	l.freed = true
	c.revoke(l)
	c.pump()
	c.unlock()
}

// revoke asks the borrower to stop. The key stays good until it has, because a
// refused access would break both queue pairs.
func (c *Conn) revoke(l *Lease) {
	if l.state != lent || c.state >= ending {
		return
	}
	l.state, l.revokedAt = revoking, c.age
	c.revoking.Push(l)
	c.tell(wire.Frame{Kind: wire.Revoke, ID: l.token.Lease})
}

func (c *Conn) releasedArrived(number uint64, why wire.Verdict) {
	l := c.lent[number]
	if l == nil {
		return
	}
	if l.state == revoking {
		c.stall = 0
	}
	delete(c.lent, number)
	if l.remote != nil {
		c.remoteReleased(l, why)
	}
	c.retireKey(l)
	for c.revoking.Len() > 0 && (*c.revoking.At(0)).state != revoking {
		c.revoking.Pop()
	}
}

// endLease gives the memory back. The lease's key is gone.
func (c *Conn) endLease(l *Lease) {
	l.state = over
	if l.expiry != nil {
		l.expiry.Stop()
	}
	delete(c.holding, l)
	if l.published {
		l.published = false
		c.published--
	}
	l.hold.End()
	if l.remote != nil {
		c.remoteLeaseEnded(l)
	}
	l.ended.Resolve(0, nil)
}

// refuseBinding fails the calls of Lend that still wait.
func (c *Conn) refuseBinding() {
	for l := range c.holding {
		if l.state == binding {
			l.ready.Resolve(0, c.refusal)
		}
	}
}
