// Package mem owns the memory that devices read and write.
//
// An [Allocator] maps slabs outside the Go heap and cuts them into allocations.
// A [Local] names bytes of one, and carries its generation, so that a stale
// handle is refused. A [Use] holds bytes for a request or a lease: Free only
// marks an allocation, and its last holder recycles it. A [Domain] registers
// memory with a protection domain when it is first used there: a whole slab or
// buffer where it may, and pieces where locked memory is scarce or pages have
// been returned. A page is never returned while a kernel device has it pinned.
//
// Locks are taken in the order block, cache, heap, and none of those is held
// across a call into a device. A segment's is, and comes before them all.
package mem

import (
	"errors"
	"fmt"
	"strings"
)

// The errors that package mr exports.
var (
	ErrFreed      = errors.New("mr: region has been freed")
	ErrOutOfRange = errors.New("mr: out of range")
	ErrAccess     = errors.New("mr: access denied")
	ErrRevoked    = errors.New("mr: lease has ended")
	ErrBadToken   = errors.New("mr: bad token")
	ErrNoMemory   = errors.New("mr: out of memory")
)

// ErrConflict is returned, never wrapped, for a request that must first call
// [Local.AwaitAbandoned].
var ErrConflict = errors.New("mr: an abandoned request still uses these bytes")

var (
	errZeroLocal  = fmt.Errorf("%w, or was never allocated: this is the zero LocalMemoryRegion; get one from Alloc or Register", ErrFreed)
	errZeroRemote = fmt.Errorf("%w: this is the zero RemoteMemoryRegion; get one from Borrow, AllocRemote or NewRemote", ErrBadToken)
	errReadOnly   = fmt.Errorf("%w: the region is mapped read-only, so it can only be a source; map it with PROT_WRITE", ErrAccess)
)

// Access is a set of rights to remote memory.
type Access uint8

// The rights.
const (
	Read Access = 1 << iota
	Write
	Atomic
)

// String gives the rights as in "Read|Write".
func (a Access) String() string {
	if a == 0 {
		return "none"
	}
	var names []string
	for i, name := range [...]string{"Read", "Write", "Atomic"} {
		if a&(1<<i) != 0 {
			names = append(names, name)
		}
	}
	if unknown := a &^ (Read | Write | Atomic); unknown != 0 {
		names = append(names, fmt.Sprintf("%#x", uint8(unknown)))
	}
	return strings.Join(names, "|")
}

// within reports whether n bytes at off lie inside size bytes.
func within(off, n, size int) bool {
	return off >= 0 && n >= 0 && n <= size-off
}

func sliceError(off, n, size int) error {
	return fmt.Errorf("%w: Slice(%d, %d) of a region of %d bytes; it takes an offset and a length", ErrOutOfRange, off, n, size)
}
