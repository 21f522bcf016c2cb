package mem

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/verbena-rdma/verbena/rdma"
)

var errDomainClosed = fmt.Errorf("mr: protection domain is closed: %w", net.ErrClosed)

// Domain is a protection domain and the registrations made in it on first use.
type Domain struct {
	pd     *rdma.PD
	access rdma.Access // of writable memory; never a remote right
	closed atomic.Bool
}

// NewDomain registers memory in pd, which stays the caller's.
func NewDomain(pd *rdma.PD) *Domain {
	d := &Domain{pd: pd, access: rdma.LocalWrite}
	if pd.Device().Attr().SafeWindows {
		d.access |= rdma.WindowBind
	}
	return d
}

// Register makes a registration that the caller closes. Like Use.MR, it makes
// room if pinning fails.
func (d *Domain) Register(buf []byte, a rdma.Access) (*rdma.MR, error) {
	if d.closed.Load() {
		return nil, errDomainClosed
	}
	return withRoomToPin(len(buf), func() (*rdma.MR, error) { return d.pd.Register(buf, a) })
}

// Close deregisters all that was registered on first use, from any allocator.
// The requests that use it must have ended.
func (d *Domain) Close() error {
	d.closed.Store(true)
	var errs []error
	for _, s := range pinned.snapshot() {
		errs = append(errs, s.deregister(d))
	}
	return errors.Join(errs...)
}

// withRoomToPin is MakingRoom for a registration of n bytes.
func withRoomToPin[T any](n int, register func() (T, error)) (T, error) {
	v, err := MakingRoom(register)
	if cannotPin(err) {
		err = fmt.Errorf("%w: cannot pin %d bytes: %w", ErrNoMemory, n, err)
	}
	return v, err
}

// MakingRoom calls create. If that runs into the locked-memory limit, as a card's
// queues can too, it unpins whatever is unused and calls it again.
func MakingRoom[T any](create func() (T, error)) (T, error) {
	v, err := create()
	if !cannotPin(err) {
		return v, err
	}
	var flushed *Allocator
	for _, s := range pinned.snapshot() {
		if s.owner != nil && s.owner != flushed {
			flushed = s.owner
			flushed.flushCaches()
		}
		if s.unused.Load() {
			_ = s.deregisterUnused() // the second try tells whether it helped
		}
	}
	return create()
}

// cannotPin recognises the locked-memory limit; one of 0 gives EPERM.
func cannotPin(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// pinned holds every segment that has a registration. It is process-wide, as
// the locked-memory limit is.
var pinned = segmentSet{members: map[*segment]struct{}{}}

type segmentSet struct {
	mu      sync.Mutex
	members map[*segment]struct{}
}

func (set *segmentSet) update(s *segment, member bool) {
	set.mu.Lock()
	defer set.mu.Unlock()
	if member {
		set.members[s] = struct{}{}
	} else {
		delete(set.members, s)
	}
}

func (set *segmentSet) snapshot() []*segment {
	set.mu.Lock()
	defer set.mu.Unlock()
	return slices.Collect(maps.Keys(set.members))
}
