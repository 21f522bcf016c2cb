package soft

import (
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/guard"
)

// grant is the memory behind a key: a region's or a window's.
type grant struct {
	key    uint32
	domain *domain
	bytes  []byte
	access driver.Access

	windows int // bound to a region

	isWindow bool
	parent   *grant     // while it is bound,
	only     *queuePair // and to which queue pair
}

const (
	remoteAccess = driver.RemoteWrite | driver.RemoteRead | driver.RemoteAtomic
	localRead    = driver.Access(0)
)

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// reach returns the bytes that a key opens, or a nil grant unless q may use them in that way.
func (q *queuePair) reach(key uint32, addr, n uint64, need driver.Access) (*grant, []byte) {
	g := fabric.grants.objects[key>>8]
	if g == nil || g.key != key {
		return nil, nil
	}
	off, size := addr-addressOf(g.bytes), uint64(len(g.bytes))
	if g.domain != q.domain || g.access&need != need || off > size || n > size-off ||
		g.isWindow && (g.only != q || need&remoteAccess == 0) {
		return nil, nil
	}
	return g, g.bytes[off : off+n]
}

// transfer copies between b and the memory that sges name, from offset on: into that memory if need is
// LocalWrite. It reports false if a key does not allow this, or if the memory has gone.
func (q *queuePair) transfer(sges []driver.SGE, offset uint32, b []byte, need driver.Access) bool {
	for ; len(b) > 0; sges = sges[1:] {
		s := sges[0]
		if offset >= s.Len {
			offset -= s.Len
			continue
		}
		g, memory := q.reach(s.Key, s.Addr, uint64(s.Len), need)
		if g == nil {
			return false
		}
		dst, src := b, memory[offset:]
		if need == driver.LocalWrite {
			dst, src = src, dst
		}
		n, ok := dma(dst, src)
		if !ok {
			return false
		}
		b, offset = b[n:], 0
	}
	return true
}

// dma copies to or from registered memory, and reports false after a fault. A card pins such
// memory. This device does not, so it can go away, and the request then fails as though the key were wrong.
func dma(dst, src []byte) (n int, ok bool) {
	defer guard.Catch(debug.SetPanicOnFault(true))
	return move(dst, src), true
}

// enroll gives g its first key.
func (g *grant) enroll() error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	number, err := fabric.grants.add(g)
	g.key = number<<8 | rand.Uint32N(256)
	return err
}

// region is a memory region.
type region struct{ grant }

// closedRegions lets memory be registered again and again with no garbage, as on a card.
var closedRegions = sync.Pool{New: func() any { return new(region) }}

func (pd *domain) Register(buf []byte, access driver.Access) (driver.MR, error) {
	if !guard.Reaches(buf) { // the kernel could not pin it for a card
		return nil, syscall.EFAULT
	}
	r, _ := closedRegions.Get().(*region)
	r.grant = grant{domain: pd, bytes: buf, access: access}
	if err := r.enroll(); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *region) LocalKey() uint32 { return r.key }

func (r *region) RemoteKey() uint32 { return r.key }

var errWindowsBound = fmt.Errorf("a window is bound to the region; invalidate or close it first: %w", syscall.EBUSY)

func (r *region) Close() error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	if r.windows > 0 {
		return errWindowsBound
	}
	delete(fabric.grants.objects, r.key>>8)
	r.bytes = nil
	closedRegions.Put(r)
	return nil
}

// window is a type-2 memory window.
type window struct {
	grant
	posted atomic.Uint32 // the key of the last bind that was posted
}

func (pd *domain) NewWindow() (driver.Window, error) {
	w := &window{grant: grant{domain: pd, isWindow: true}}
	if err := w.enroll(); err != nil {
		return nil, err
	}
	w.posted.Store(w.key)
	return w, nil
}

func (w *window) RemoteKey() uint32 { return w.posted.Load() }

func (w *window) Close() error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	w.unbind()
	delete(fabric.grants.objects, w.key>>8)
	return nil
}

func (g *grant) unbind() {
	if g.parent != nil {
		g.parent.windows--
		g.parent, g.only, g.bytes = nil, nil, nil
	}
}

// bind carries out a bind request.
func (q *queuePair) bind(r *request) bool {
	w, access := &r.bind.Window.(*window).grant, r.bind.Access
	if fabric.grants.objects[r.Key>>8] != w || w.parent != nil || w.domain != q.domain || access&^(remoteAccess|driver.LocalWrite) != 0 {
		return false
	}
	need := driver.WindowBind
	if access&(driver.RemoteWrite|driver.RemoteAtomic) != 0 {
		need |= driver.LocalWrite
	}
	if w.parent, w.bytes = q.reach(r.regionKey, r.bind.Addr, r.bind.Len, need); w.parent == nil {
		return false
	}
	w.parent.windows++
	w.key, w.access, w.only = r.Key, access, q
	return true
}

// invalidate unbinds the window that has the key. As on mlx5, it must be tied to q.
func (q *queuePair) invalidate(key uint32) bool {
	g := fabric.grants.objects[key>>8]
	if g == nil || g.key != key || g.only != q {
		return false
	}
	g.unbind()
	return true
}
