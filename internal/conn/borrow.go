package conn

import (
	"errors"
	"fmt"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var errRevoked = fmt.Errorf("%w: it was revoked, released or freed, or it expired; ask the peer for a new token", mem.ErrRevoked)

// borrower is this side's view of the peer's leases.
type borrower struct {
	borrowed    map[uint64]*borrowed
	endedLeases lease.Ended
}

// borrowed is one of the peer's leases.
type borrowed struct {
	conn   *Conn
	number uint64
	key    uint32
	access mem.Access

	tokenMade atomic.Bool // so memory from AllocRemote may yet be claimed

	users   int // live requests
	ended   bool
	failure atomic.Pointer[error] // of the first request that was refused or failed
}

// FirstFailure returns the error of the first request through r's lease that was
// refused or has failed, or nil.
func FirstFailure(r mem.Remote) error {
	if b, ok := r.Lease().(*borrowed); ok {
		if err := b.failure.Load(); err != nil {
			return *err
		}
	}
	return nil
}

func (b *borrowed) fail(err error) { b.failure.CompareAndSwap(nil, &err) }

// blame notes that a request through remote was refused.
func blame(remote *mem.Remote, err error) {
	if b, ok := remote.Lease().(*borrowed); ok {
		b.fail(err)
	}
}

// Borrow returns the region that a token names. It sends nothing.
func (c *Conn) Borrow(token []byte) (mem.Remote, error) {
	t, err := decodeToken(token, c.peerID, "it was not made by this connection's peer; Borrow it on the connection that it was lent on")
	if err != nil {
		return mem.Remote{}, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.refusal != nil {
		return mem.Remote{}, c.refusal
	}
	return c.borrow(t)
}

func decodeToken(token []byte, lender uint64, otherwise string) (wire.Token, error) {
	t, err := wire.DecodeToken(token)
	if err != nil {
		return t, fmt.Errorf("%w: %w; pass it on whole and unchanged", mem.ErrBadToken, err)
	}
	if t.Lender != lender {
		return t, fmt.Errorf("%w: %s", mem.ErrBadToken, otherwise)
	}
	return t, nil
}

func (c *Conn) borrow(t wire.Token) (mem.Remote, error) {
	if c.endedLeases.Contains(t.Lease) {
		return mem.Remote{}, errRevoked
	}
	b := c.borrowed[t.Lease]
	if b == nil {
		if len(c.borrowed) >= 2*lease.MaxLive {
			return mem.Remote{}, fmt.Errorf("%w: the peer cannot have lent %d regions at once", mem.ErrBadToken, len(c.borrowed))
		}
		if c.borrowed == nil {
			c.borrowed = map[uint64]*borrowed{}
		}
		b = &borrowed{conn: c, number: t.Lease, key: t.Key, access: mem.Access(t.Access)}
		c.borrowed[t.Lease] = b
	}
	return mem.NewRemote(b, t.Addr, t.Len, b.key, b.access), nil
}

// Token implements mem.RemoteLease.
func (b *borrowed) Token(addr uint64, n int) []byte {
	b.tokenMade.Store(true)
	return wire.Token{Access: uint8(b.access), Lender: b.conn.peerID, Lease: b.number, Addr: addr, Len: n, Key: b.key}.Encode()
}

// Release implements mem.RemoteLease.
func (b *borrowed) Release() error {
	c := b.conn
	c.mu.Lock()
	if c.state < ending {
		c.giveUp(b.number)
		c.pump()
	}
	c.unlock()
	return nil
}

func (c *Conn) revokeArrived(number uint64) error {
	c.giveUp(number)
	if !c.endedLeases.Plausible() {
		return errors.New("it revokes leases that it cannot have granted")
	}
	return nil
}

// giveUp refuses new requests on a lease, and tells the lender once the live ones have ended.
func (c *Conn) giveUp(number uint64) {
	if !c.endedLeases.Add(number) {
		return
	}
	b := c.borrowed[number]
	if b == nil {
		c.tell(wire.Frame{Kind: wire.Released, ID: number})
		return
	}
	delete(c.borrowed, number)
	if b.ended = true; b.users == 0 {
		c.drained(b)
	}
}

// use keeps all of the leases for one request, or none.
func (c *Conn) use(leases []*borrowed) error {
	for _, b := range leases {
		if b.ended {
			return errRevoked
		}
	}
	for _, b := range leases {
		b.users++
	}
	return nil
}

// drained confirms the end of a lease, whose last request has finished.
func (c *Conn) drained(b *borrowed) {
	f := wire.Frame{Kind: wire.Released, ID: b.number}
	if b.tokenMade.Load() {
		f.Verdict = wire.HandedOver
	}
	c.tell(f)
}
