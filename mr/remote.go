package mr

import "github.com/verbena-rdma/verbena/internal/mem"

// Access is a set of rights to remote memory.
type Access uint8

// The rights, which combine with |.
const (
	Read   Access = 1 << iota // the borrower may read the bytes
	Write                     // it may write them
	Atomic                    // it may compare-and-swap and fetch-and-add
)

// String returns the rights as in "Read|Write".
func (a Access) String() string { return mem.Access(a).String() }

// Token describes lent memory to the peer that it was lent to. It is opaque,
// checksummed and at most 64 bytes long. Carry it in any message, or out of band.
type Token []byte

// RemoteMemoryRegion names bytes in a peer's memory. It is a small value that
// is good on the connection that made it. Its methods are safe for concurrent
// use. Using the zero value gives [ErrBadToken].
type RemoteMemoryRegion mem.Remote

// NewRemote describes n bytes at addr in a peer that does not run Verbena, for
// use with a pollers.Queue. The peer supplies all four values, and a request is
// checked against them before it is posted. If n is negative, or the range
// wraps around, every use of the region gives [ErrOutOfRange].
func NewRemote(addr uint64, n int, rkey uint32, a Access) RemoteMemoryRegion {
	return RemoteMemoryRegion(mem.NewRemote(nil, addr, n, rkey, mem.Access(a)))
}

// Len returns the region's size in bytes.
func (r RemoteMemoryRegion) Len() int { return mem.Remote(r).Len() }

// Access returns the rights that the owner granted.
func (r RemoteMemoryRegion) Access() Access { return Access(mem.Remote(r).Access()) }

// Slice returns the n bytes that start at off, under the same lease. It returns
// [ErrOutOfRange] if they are not all in r.
func (r RemoteMemoryRegion) Slice(off, n int) (RemoteMemoryRegion, error) {
	s, err := mem.Remote(r).Slice(off, n)
	return RemoteMemoryRegion(s), err
}

// Token returns a token for r's bytes, which is the caller's to keep. It is nil
// for a region from [NewRemote].
func (r RemoteMemoryRegion) Token() Token { return mem.Remote(r).Token() }

// Release ends the whole lease, even if r is a slice of it, once its posted
// requests have ended. Later requests get [ErrRevoked]. Calling it is optional,
// and does nothing for a region from [NewRemote].
func (r RemoteMemoryRegion) Release() error { return mem.Remote(r).Release() }
