package mem

import (
	"fmt"
	"math"
)

// RemoteLease is the borrower's record of a lease. Implement it on a pointer,
// so that a Remote stays comparable.
type RemoteLease interface {
	// Token encodes n bytes of the lease, from addr.
	Token(addr uint64, n int) []byte
	Release() error
}

// Remote names bytes in a peer's memory.
type Remote struct {
	lease  RemoteLease
	addr   uint64
	n      int
	key    uint32
	access Access
	valid  bool // not the zero value, and not an impossible range
}

// NewRemote describes n bytes at addr. A nil lease means a foreign peer's memory.
// An impossible range gives a handle that refuses every use.
func NewRemote(lease RemoteLease, addr uint64, n int, key uint32, a Access) Remote {
	valid := n >= 0 && uint64(n) <= math.MaxUint64-addr
	return Remote{lease: lease, addr: addr, n: n, key: key, access: a, valid: valid}
}

// Lease is nil for a foreign peer's memory.
func (r Remote) Lease() RemoteLease { return r.lease }

// Addr is the address of the first byte, in the peer.
func (r Remote) Addr() uint64 { return r.addr }

// Key is the remote key.
func (r Remote) Key() uint32 { return r.key }

// Len is the size in bytes.
func (r Remote) Len() int { return max(r.n, 0) }

// Access is what the peer allows.
func (r Remote) Access() Access { return r.access }

// Slice names n bytes from off.
func (r Remote) Slice(off, n int) (Remote, error) {
	if !r.valid {
		return Remote{lease: r.lease}, &refusal{r: r}
	}
	if !within(off, n, r.n) {
		return Remote{lease: r.lease}, sliceError(off, n, r.n) // a request through it counts against the lease
	}
	r.addr += uint64(off)
	r.n = n
	return r, nil
}

// Token encodes these bytes of the lease. It is nil if there is no lease.
func (r Remote) Token() []byte {
	if r.lease == nil || !r.valid {
		return nil
	}
	return r.lease.Token(r.addr, r.n)
}

// Release ends the lease, if there is one.
func (r Remote) Release() error {
	switch {
	case !r.valid:
		return &refusal{r: r}
	case r.lease == nil:
		return nil
	}
	return r.lease.Release()
}

// Check reports whether a request that needs the given rights may touch the
// first n bytes. It calls nothing, so that it is inlined.
func (r Remote) Check(n int, need Access) error {
	if _, _, _, ok := r.Target(n, need); ok {
		return nil
	}
	return &refusal{r, n, need}
}

// Target returns what a request needs, and whether Check would pass. It takes a
// pointer because copying r would cost as much as all the rest.
func (r *Remote) Target(n int, need Access) (lease RemoteLease, addr uint64, key uint32, ok bool) {
	return r.lease, r.addr, r.key, r.valid && uint(n) <= uint(r.n) && need&^r.access == 0 && (need&Atomic == 0 || r.addr%8 == 0)
}

// refusal is a failed Check, explained on demand.
type refusal struct {
	r    Remote
	n    int
	need Access
}

func (e *refusal) Error() string { return e.Unwrap().Error() }

func (e *refusal) Unwrap() error {
	switch r := e.r; {
	case r == Remote{}:
		return errZeroRemote
	case !r.valid && r.lease != nil:
		return fmt.Errorf("%w: this RemoteMemoryRegion came from a Slice that failed; check that error", ErrBadToken)
	case !r.valid:
		return fmt.Errorf("%w: NewRemote was given %d bytes at %#x, which is not a range of addresses", ErrOutOfRange, r.n, r.addr)
	case !within(0, e.n, r.n):
		return fmt.Errorf("%w: the request moves %d bytes, but the remote region has %d; slice the local regions, or have more lent", ErrOutOfRange, e.n, r.n)
	case e.need&^r.access != 0:
		return fmt.Errorf("%w: the request needs %v, but the remote region allows %v; its owner must lend it with that right", ErrAccess, e.need, r.access)
	default:
		return fmt.Errorf("%w: an atomic needs an address aligned to 8 bytes, and %#x is not; slice the region at an aligned offset", ErrOutOfRange, r.addr)
	}
}
