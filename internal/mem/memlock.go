package mem

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"sync/atomic"
	"syscall"
)

// The locked-memory limit is the process's, and is shared out by these divisors.
const (
	connectionShare = 2   // the most that connections keep for themselves
	wholeShare      = 4   // what must stay free for a segment to be pinned whole
	admissionShare  = 8   // what a new connection must leave free
	lastShare       = 16  // left to the buffers through which unpinned memory is copied
	pieceShare      = 256 // the unit in which memory is pinned
)

// unlimited stands for the limit of a process that has none, or is exempt.
const unlimited = min(maxLimit, math.MaxInt/4+1)

// Pinned is the memory of the whole process that devices have pinned, as the kernel counts it.
func Pinned() int64 { return int64(pinnedByProcess()) }

func noLockLimit() int { return unlimited }

// pieceUnder gives the power of two to which registrations are rounded.
func pieceUnder(limit int) int {
	return 1 << (bits.Len(uint(max(limit/pieceShare, systemPage))) - 1)
}

func errLockLimit(limit int, what string) error {
	return fmt.Errorf("%w: %s: the locked-memory limit (RLIMIT_MEMLOCK) is %d KiB; raise it with `ulimit -l`, "+
		"LimitMEMLOCK in a systemd unit or `--ulimit memlock=-1` for a container, or grant CAP_IPC_LOCK", ErrNoMemory, what, limit>>10)
}

// withRoomToPin calls register, which pins n bytes and must leave keep of the limit.
func withRoomToPin[T any](n, keep, limit int, register func() (T, error)) (v T, err error) {
	// The kernel counts even a hopeless attempt for a moment, and fails others meanwhile.
	if limit != unlimited && (n > limit-keep || keep > 0 && !clearRoom(n+keep, limit)) {
		return v, errLockLimit(limit, fmt.Sprintf("cannot pin %d bytes", n))
	}
	if v, err = makingRoom(n, register); cannotPin(err) {
		err = fmt.Errorf("%w: cannot pin %d bytes: %w", ErrNoMemory, n, err)
	}
	return v, err
}

// clearRoom unpins what is idle until n bytes of the limit are free, or reports
// false. It goes by the kernel's count, which includes queues and other libraries.
func clearRoom(n, limit int) bool {
	for range maxEvictionRounds {
		short := pinnedByProcess() + n - limit
		if short <= 0 {
			return true
		}
		if !evictable.evict(short) {
			break
		}
	}
	return pinnedByProcess()+n <= limit // another goroutine may have made the room
}

// Others may take the room that a goroutine has made, so it tries several times.
const maxEvictionRounds = 24

// MakingRoom calls create. While that runs into the locked-memory limit, as a
// card's queues can too, it unpins what is idle and calls it again.
func MakingRoom[T any](create func() (T, error)) (T, error) { return makingRoom(minPiece, create) }

func makingRoom[T any](n int, create func() (T, error)) (T, error) {
	v, err := create()
	for round, more := 0, true; more && round < maxEvictionRounds && cannotPin(err); round++ {
		more = evictable.evict(n)
		n = min(2*n, unlimited)
		v, err = create()
	}
	return v, err
}

// cannotPin recognises the locked-memory limit; one of 0 gives EPERM.
func cannotPin(err error) bool {
	return errors.Is(err, syscall.ENOMEM) || errors.Is(err, syscall.EPERM)
}

// connectionBytes is what the connections of the process keep locked.
var connectionBytes atomic.Int64

// Admission is a connection's claim on locked memory. The zero value has none.
type Admission struct{ bytes int64 }

// Admit lets a new connection lock n bytes in d for as long as it lasts, unless
// that would take the room that others need for their transfers and leases.
func (d *Domain) Admit(n int) (Admission, error) {
	if !d.locks {
		return Admission{}, nil
	}
	a, limit := Admission{int64(n)}, d.limit()
	all := connectionBytes.Add(a.bytes)
	if limit == unlimited || all <= int64(limit/connectionShare) && clearRoom(n+limit/admissionShare, limit) {
		return a, nil
	}
	a.End()
	return a, errLockLimit(limit, fmt.Sprintf("another connection's %d KiB would take the room of transfers and leases", n>>10))
}

// End gives up the claim, and may be called again.
func (a *Admission) End() {
	connectionBytes.Add(-a.bytes)
	a.bytes = 0
}

// evictable holds every open pin of a kernel device, in the order of eviction.
var evictable pinList

// evict closes idle pins of n bytes or more, and reports whether there were any.
func (q *pinList) evict(n int) (evicted bool) {
	for n > 0 {
		p := q.victim()
		if p == nil {
			break
		}
		p.retire()
		n -= p.pinnedSize()
		evicted = true
	}
	return evicted
}

// victim gives an idle pin, or nil. One that was used since its last turn gets another.
func (q *pinList) victim() *pin {
	q.mu.Lock()
	defer q.mu.Unlock()
	var spared *pin
	for range q.len {
		p := q.pins.Front()
		p.inEvictable.Leave()
		q.pins.Push(&p.inEvictable, p)
		switch {
		case !p.idle():
		case !p.used.Swap(false):
			return p
		case spared == nil:
			spared = p
		}
	}
	return spared
}
