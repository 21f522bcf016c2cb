package soft

import (
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/cpu"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// grant is the memory behind a key: a region's or a window's.
type grant struct {
	// state is the key in the upper half, then liveBit, then the number of pins.
	state atomic.Uint64

	// These change only while the grant is neither live nor pinned.
	domain *domain
	bytes  []byte
	access driver.Access
	only   *queuePair // of a window

	trusted atomic.Bool // see Trust

	window  *window      // nil for a region
	windows atomic.Int32 // bound to a region; negative once it is closing

	mu    sync.Mutex
	loans []recaller

	_ cpu.CacheLinePad // every transfer writes state
}

// recaller is a permission for another process to read a grant's bytes.
type recaller interface{ recall() }

const (
	liveBit = 1 << 31
	pinMask = liveBit - 1

	remoteAccess = driver.RemoteWrite | driver.RemoteRead | driver.RemoteAtomic
	everyAccess  = remoteAccess | driver.LocalWrite | driver.WindowBind
	localRead    = driver.Access(0)
)

// grants are found by the upper 24 bits of their keys.
var grants table[grant]

// span is pinned memory. It cannot be revoked until it is released.
type span struct {
	bytes []byte
	grant *grant
}

func (s span) release() { s.grant.state.Add(^uint64(0)) }

// pin returns the bytes that s names, if q may use them in that way.
func (q *queuePair) pin(s driver.SGE, need driver.Access) (span, bool) {
	return q.pinRange(s.Key, s.Addr, uint64(s.Len), need)
}

func (q *queuePair) pinRange(key uint32, addr, n uint64, need driver.Access) (span, bool) {
	g := grants.find(key >> 8)
	if g == nil {
		return span{}, false
	}
	for {
		state := g.state.Load()
		if state&^pinMask != uint64(key)<<32|liveBit {
			return span{}, false
		}
		if g.state.CompareAndSwap(state, state+1) {
			break
		}
	}
	off, size := addr-addressOf(g.bytes), uint64(len(g.bytes))
	if g.domain != q.domain || g.access&need != need || off > size || n > size-off ||
		g.window != nil && (g.only != q || need&remoteAccess == 0) {
		span{grant: g}.release()
		return span{}, false
	}
	return span{g.bytes[off : off+n], g}, true
}

func (g *grant) key() uint32 { return uint32(g.state.Load() >> 32) }

func (g *grant) open(key uint32) { g.state.Store(uint64(key)<<32 | liveBit) }

// revoke kills the key and returns once nothing uses the memory.
func (g *grant) revoke() {
	g.state.And(^uint64(liveBit))
	for g.state.Load()&pinMask != 0 {
		runtime.Gosched()
	}
	g.mu.Lock()
	for _, loan := range g.loans {
		loan.recall()
	}
	g.loans = slices.Delete(g.loans, 0, len(g.loans))
	g.mu.Unlock()
	g.bytes, g.only = nil, nil
}

// enroll gives g its first key.
func (g *grant) enroll() (uint32, error) {
	number, err := grants.add(g)
	return number<<8 | rand.Uint32N(256), err
}

// region is a memory region. Closed ones are reused, so that registering makes no garbage.
type region struct{ grant }

var regions = sync.Pool{New: func() any { return new(region) }}

func needsLocalWrite(a driver.Access) bool { return a&(driver.RemoteWrite|driver.RemoteAtomic) != 0 }

// RefuseRegions chooses registrations in the process that fail, while it is set.
// Tests use it to stand in for a kernel that will not pin.
var RefuseRegions atomic.Pointer[func(buf []byte) bool]

func (pd *domain) Register(buf []byte, access driver.Access) (driver.MR, error) {
	access &^= driver.RelaxedOrdering
	switch refuses := RefuseRegions.Load(); {
	case refuses != nil && (*refuses)(buf):
		return nil, syscall.EFAULT
	case len(buf) == 0:
		return nil, invalid("a region cannot be empty")
	case access&^everyAccess != 0:
		return nil, invalid("unknown access flags %#x", uint32(access&^everyAccess))
	case needsLocalWrite(access) && access&driver.LocalWrite == 0:
		return nil, invalid("remote write and atomic access need local write access")
	}
	r := takeFrom[region](&regions)
	key, err := r.enroll()
	if err != nil {
		return nil, err
	}
	r.domain, r.bytes, r.access = pd, buf, access
	r.windows.Store(0)
	r.trusted.Store(false)
	r.open(key)
	return r, nil
}

func (r *region) LocalKey() uint32 { return r.key() }

func (r *region) RemoteKey() uint32 { return r.key() }

var errWindowsBound = fmt.Errorf("a window is bound to the region; invalidate or close it first: %w", syscall.EBUSY)

func (r *region) Close() error {
	if !r.windows.CompareAndSwap(0, -maxObjects) {
		return errWindowsBound
	}
	r.revoke()
	grants.remove(r.key() >> 8)
	r.domain = nil
	regions.Put(r)
	return nil
}

// window is a type-2 memory window.
type window struct {
	grant  grant
	posted atomic.Uint32 // the key of the last bind that was posted

	mu     sync.Mutex
	parent *grant // while bound
	closed bool
}

func (pd *domain) NewWindow() (driver.Window, error) {
	w := new(window)
	w.grant.domain, w.grant.window = pd, w
	key, err := w.grant.enroll()
	if err != nil {
		return nil, err
	}
	w.grant.state.Store(uint64(key) << 32)
	w.posted.Store(key)
	return w, nil
}

func (w *window) RemoteKey() uint32 { return w.posted.Load() }

func (w *window) Close() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.unbind()
	w.closed = true
	grants.remove(w.grant.key() >> 8)
	return nil
}

func (w *window) unbind() {
	if w.parent != nil {
		w.grant.revoke()
		w.parent.windows.Add(-1)
		w.parent = nil
	}
}

// RefuseBinds makes every bind in the process fail while it is set. Tests use it
// to stand in for a card whose windows do not work.
var RefuseBinds atomic.Bool

// bind carries out a bind request.
func (q *queuePair) bind(r *request) bool {
	w := r.window
	w.mu.Lock()
	defer w.mu.Unlock()
	access := driver.Access(r.swap)
	if w.closed || w.parent != nil || w.grant.domain != q.domain || r.key>>8 != w.grant.key()>>8 ||
		access&^(remoteAccess|driver.LocalWrite) != 0 || RefuseBinds.Load() {
		return false
	}
	need := driver.WindowBind
	if needsLocalWrite(access) {
		need |= driver.LocalWrite
	}
	s, ok := q.pinRange(r.imm, r.addr, r.operand, need)
	if !ok {
		return false
	}
	defer s.release()
	if s.grant.windows.Add(1) < 0 {
		return false
	}
	w.parent = s.grant
	w.grant.bytes, w.grant.access, w.grant.only = s.bytes, access, q
	w.grant.trusted.Store(s.grant.trusted.Load())
	w.grant.open(r.key)
	return true
}

// invalidate unbinds the window that has the key. As on mlx5, it must be tied to q.
func (q *queuePair) invalidate(key uint32) bool {
	g := grants.find(key >> 8)
	if g == nil || g.window == nil {
		return false
	}
	w := g.window
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.parent == nil || g.key() != key || g.only != q {
		return false
	}
	w.unbind()
	return true
}
