package rdma

import (
	"errors"
	"math"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/dmabuf"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// Access is a set of rights to memory. The device may always read it locally.
type Access uint32

// The values of ibv_access_flags. RemoteWrite and RemoteAtomic need LocalWrite.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	WindowBind

	// RelaxedOrdering lets a card's writes to a region pass each other on PCIe, which some
	// machines need to reach full speed. A completion still proves that earlier bytes are
	// there, but of two writes to the same bytes either may win, and a flag in memory says
	// nothing of its neighbours. A device that lacks it ignores it. It was not run on a card.
	RelaxedOrdering Access = 1 << 20

	remoteAccess = RemoteWrite | RemoteRead | RemoteAtomic
	allAccess    = LocalWrite | remoteAccess | WindowBind | RelaxedOrdering
)

// MR is a registered memory region. Peers and SGEs name its bytes by address.
type MR struct {
	life life
	pd   *PD

	addr       atomic.Uint64
	lkey, rkey atomic.Uint32

	mu      sync.Mutex
	drv     driver.MR // nil: nothing is registered
	len     int
	access  Access
	pinner  runtime.Pinner
	windows anchor // guarded by pd.bindings

	owned, mapped *dmabuf.Buffer // that it opened, and that it has through a mapping
}

// registered keeps a region that was never closed from the garbage collector,
// since the device can still write to its memory.
var registered sync.Map

// Register opens buf, which may be heap or mapped memory, to the device until
// the region is closed. The caller must not unmap it before then.
//
// Before Linux 5.13 a forked child lacks buf's pages, and each region that touches
// no other takes two of vm.max_map_count: there, prefer a few large ones.
func (pd *PD) Register(buf []byte, a Access) (*MR, error) {
	const op = "register memory"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	m := &MR{pd: pd}
	m.life.destroy = func() error {
		registered.Delete(m)
		return nil
	}
	err := pd.dev.supply(op, &m.life, &pd.life, func() error {
		if len(buf) == 0 {
			return invalid("the buffer is empty")
		}
		if err := pd.dev.checkRegion(buf, a); err != nil {
			return err
		}
		return m.register(buf, a)
	})
	if err != nil {
		return nil, err
	}
	registered.Store(m, nil)
	return m, nil
}

func (d *Device) checkRegion(buf []byte, a Access) error {
	switch {
	case a&^allAccess != 0:
		return invalid("access %v has unknown bits", a)
	case a&(RemoteWrite|RemoteAtomic) != 0 && a&LocalWrite == 0:
		return invalid("access %v also needs LocalWrite", a)
	case uint64(len(buf)) > d.attr.MaxMRSize:
		return invalid("%d bytes is more than the device's limit of %d", len(buf), d.attr.MaxMRSize)
	}
	return nil
}

// register knows a dma-buf by its addresses, so the packages above pass parts of one like any other bytes.
func (m *MR) register(buf []byte, a Access) (err error) {
	var drv driver.MR
	addr := uint64(uintptr(unsafe.Pointer(&buf[0])))
	if b := dmabuf.At(addr); b != nil {
		drv, err = m.registerDMABuf(b, buf, addr, a)
	} else {
		m.pinner.Pin(&buf[0])
		drv, err = m.pd.drv.Register(buf, driver.Access(a))
	}
	if err != nil {
		m.pinner.Unpin()
		return explain(explainNoMemory(err), "%d bytes", len(buf))
	}
	m.drv, m.len, m.access = drv, len(buf), a
	m.addr.Store(addr)
	m.lkey.Store(drv.LocalKey())
	m.rkey.Store(drv.RemoteKey())
	return nil
}

// explainNoMemory names the usual cause of a failure to pin memory, which a
// card's queues need too. With a limit of 0 the kernel answers EPERM.
func explainNoMemory(err error) error {
	if !errors.Is(err, syscall.ENOMEM) && !errors.Is(err, syscall.EPERM) {
		return err
	}
	limit, limited := lockedMemoryLimit()
	if !limited {
		return explain(err, "RLIMIT_MEMLOCK is unlimited, so the device or the kernel has run out")
	}
	return explain(err, "the locked-memory limit (RLIMIT_MEMLOCK) is %d KiB; raise it with `ulimit -l`, "+
		"LimitMEMLOCK in a systemd unit or `--ulimit memlock=-1` for a container, or grant CAP_IPC_LOCK", limit>>10)
}

func (m *MR) deregister() error {
	if m.drv == nil {
		return nil
	}
	if err := m.pd.bindings.destroy(&m.windows, m.drv); err != nil {
		return err
	}
	m.drv, m.len = nil, 0
	m.addr.Store(0)
	m.lkey.Store(0)
	m.rkey.Store(0)
	m.pinner.Unpin()
	m.letGoOfDMABuf()
	return nil
}

func (m *MR) isZero() bool { return m == nil || m.pd == nil }

// Reregister gives back the region's memory, as Close does, and registers buf
// under new keys without allocating. If buf is empty, or the device refuses it,
// the region is left covering nothing and can be registered again.
func (m *MR) Reregister(buf []byte, a Access) error {
	const op = "register memory"
	if m.isZero() {
		return zeroError(op)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	d := m.pd.dev
	if m.life.closed() {
		return d.fail(op, ErrClosed)
	}
	if err := d.checkRegion(buf, a); err != nil {
		return d.fail(op, err)
	}
	if err := m.deregister(); err != nil || len(buf) == 0 {
		return d.fail("deregister memory", err)
	}
	return d.fail(op, m.register(buf, a))
}

// LocalKey returns the key that an [SGE] needs.
func (m *MR) LocalKey() uint32 {
	if m == nil {
		return 0
	}
	return m.lkey.Load()
}

// RemoteKey returns the key that a peer needs. It works through every queue
// pair of the region's domain.
func (m *MR) RemoteKey() uint32 {
	if m == nil {
		return 0
	}
	return m.rkey.Load()
}

// Addr returns the address of the region's first byte.
func (m *MR) Addr() uint64 {
	if m == nil {
		return 0
	}
	return m.addr.Load()
}

// SGE names the n bytes that start off bytes into the region.
func (m *MR) SGE(off, n int) (SGE, error) {
	const op = "slice region"
	if m.isZero() {
		return SGE{}, zeroError(op)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	switch {
	case m.life.closed():
		return SGE{}, m.pd.dev.fail(op, ErrClosed)
	case off < 0 || n < 0 || off > m.len || n > m.len-off:
		return SGE{}, m.pd.dev.fail(op, invalid("%d bytes at offset %d lie outside its %d", n, off, m.len))
	case uint64(n) > math.MaxUint32:
		return SGE{}, m.pd.dev.fail(op, invalid("%d bytes is more than one SGE holds", n))
	}
	return SGE{Addr: m.Addr() + uint64(off), Len: uint32(n), Key: m.LocalKey()}, nil
}

// Close revokes the region's keys and the windows bound to it, and gives the
// memory back to the caller. A request that has yet to use it fails. One that has
// ended must still be polled, or its queue pair closed, before the memory is
// reused: mlx5 copies a small message into place during the poll. On a device that
// is being unplugged, Close waits until the kernel has stopped it, and succeeds.
func (m *MR) Close() error {
	if m.isZero() {
		return nil
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := m.deregister(); err != nil {
		return m.pd.dev.fail("deregister memory", err)
	}
	return m.life.close()
}
