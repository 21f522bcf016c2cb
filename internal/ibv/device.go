//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"cmp"
	"errors"
	"math/bits"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Devices lists the kernel's devices.
func Devices() (infos []driver.Info, err error) {
	err = withDevices(func(list []*cDevice) error {
		for _, d := range list {
			node, err := numaNode(cString(d.ibdevPath[:]))
			if err != nil {
				return err
			}
			infos = append(infos, driver.Info{
				Name:     cString(d.name[:]),
				GUID:     bits.ReverseBytes64(uint64(call(verbs.getDeviceGUID, addressOf(d)))),
				IWARP:    d.transportType == transportIWARP,
				NUMANode: node,
			})
		}
		return nil
	})
	return infos, err
}

// numaNode reads a device's node from its directory in sysfs.
func numaNode(dir string) (int, error) {
	text, err := readSysfs(dir, "device", "numa_node")
	if node, malformed := strconv.Atoi(text); malformed == nil {
		return max(node, -1), nil
	}
	return -1, err
}

// readSysfs gives "" for an attribute that cannot be read, and fails only in a shortage.
func readSysfs(path ...string) (string, error) {
	text, err := os.ReadFile(filepath.Clean(filepath.Join(path...)))
	return strings.TrimSpace(string(text)), explainShortage(err)
}

type device struct {
	c       *cContext
	addr    uintptr
	limits  *cDeviceAttr
	habits  driver.Provider
	isMLX5  bool // and libmlx5 is loaded
	vectors atomic.Uint32
	stacks  stacks
	pkeys   pkeyTables
	spacer  uintptr // a CQ that is never used; see coverBadOffset

	presence presence

	subjects sync.Map // from the address of each QP, CQ and SRQ to that object

	mu    sync.Mutex // held while an event is read
	frame frame
	event array[cAsyncEvent]
}

// Open opens the named device.
func Open(name string) (driver.Device, error) {
	d := &device{pkeys: pkeyTables{byPort: map[uint8]pkeyTable{}}}
	err := withDevices(func(list []*cDevice) (err error) {
		for _, c := range list {
			if cString(c.name[:]) == name {
				if err := checkNode(c); err != nil {
					return err
				}
				d.addr, err = create(verbs.openDevice, addressOf(c))
				return orShortage(err)
			}
		}
		return syscall.ENODEV
	})
	if err != nil {
		return nil, err
	}
	d.c, d.limits = at[cContext](d.addr), new(cDeviceAttr)
	d.watchPresence()
	err = do(verbs.queryDevice, d.addr, uintptr(unsafe.Pointer(d.limits)))
	if err == nil {
		err = d.recognise()
	}
	if err == nil && canCallDirectly && d.habits.Brief {
		err = d.stacks.open()
	}
	if err := errors.Join(err, unix.SetNonblock(d.EventFD(), true), d.event.reserve(1), d.coverBadOffset()); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// coverBadOffset works around siw's library, which takes the mapping offset
// 0x90000 for an error and refuses any queue that the kernel puts there. Offsets
// are handed out from 0, so a first queue that reaches past it keeps it taken.
func (d *device) coverBadOffset() (err error) {
	const entries = 1 << 15 // of 32 bytes each
	if d.limits.vendorID == driver.VendorSoftIWARP {
		d.spacer, err = create(verbs.createCQ, d.addr, entries, 0, 0, 0)
	}
	return err
}

func (d *device) iWARP() bool { return d.c.device.transportType == transportIWARP }

func (d *device) Attr() (driver.DeviceAttr, error) {
	a, sges := d.limits, d.habits.SGEs
	// Before release 41, libmlx5 writes a bind beyond the end of the send queue instead of
	// wrapping it (efad77085), and the card binds the window to whatever the queue held.
	// Release 41 has no symbol to tell it from 40.
	overrunsBinds := d.isMLX5 && mlx5.since42 == 0
	windows := a.deviceCapFlags&(capWindow2A|capWindow2B) != 0 && d.c.ops.allocMw != 0 && !overrunsBinds
	return driver.DeviceAttr{
		Firmware: cString(a.fwVer[:]), VendorID: a.vendorID, PartID: a.vendorPartID, Ports: int(a.physPortCnt),
		MaxMRSize: a.maxMrSize, MaxQP: int(a.maxQp), MaxQPDepth: int(a.maxQpWr),
		MaxSGE: sges(int(a.maxSge)), MaxReadSGE: sges(int(a.maxSgeRd)), MaxCQ: int(a.maxCq), MaxCQDepth: int(a.maxCqe),
		MaxMR: int(a.maxMr), MaxPD: int(a.maxPd),
		MaxSRQ: int(a.maxSrq), MaxSRQDepth: int(a.maxSrqWr), MaxSRQSGE: sges(int(a.maxSrqSge)),
		MaxReadsServed: int(a.maxQpRdAtom), MaxReadsIssued: int(a.maxQpInitRdAtom),
		Atomics: a.atomicCap != atomicNone,
		Windows: windows, SafeWindows: windows && a.vendorID == driver.VendorMellanox, DC: d.isMLX5,
	}, nil
}

func mtuBytes(code int32) int {
	if code < mtu256 {
		return 0
	}
	return 256 << (code - mtu256)
}

func mtuCode(bytes int) int32 { return int32(bits.Len(uint(bytes) / 256)) }

func (d *device) Port(port uint8) (driver.PortAttr, error) {
	// The symbol fills in as much as the oldest headers had, which is enough.
	var a cPortAttr
	if err := do(verbs.queryPort, d.addr, uintptr(port), uintptr(unsafe.Pointer(&a))); err != nil {
		return driver.PortAttr{}, err
	}
	attr := driver.PortAttr{
		State: driver.PortState(a.state), LinkLayer: driver.LinkLayer(a.linkLayer),
		MaxMTU: mtuBytes(a.maxMtu), ActiveMTU: mtuBytes(a.activeMtu),
		LID: a.lid, GIDTableLen: int(a.gidTblLen), MaxMessageSize: a.maxMsgSz,
		NeedsGRH: a.flags&portNeedsGRH != 0,
	}
	// EFA and usNIC have transports of their own.
	standard := d.c.device.transportType == transportIB
	attr.NoRC = !standard && !d.iWARP()
	if attr.LinkLayer == driver.LinkUnspecified && standard {
		attr.LinkLayer = driver.LinkInfiniBand // as older providers mean it
	}
	return attr, nil
}

func (d *device) GID(port uint8, index int) (driver.GIDEntry, error) {
	if verbs.queryGIDEx == 0 {
		return d.oldGID(port, index)
	}
	var e cGIDEntry
	err := do(verbs.queryGIDEx, d.addr, uintptr(port), uintptr(index), uintptr(unsafe.Pointer(&e)), 0, unsafe.Sizeof(e))
	return driver.GIDEntry{GID: e.gid, Type: driver.GIDType(e.gidType), IfIndex: int(e.ndevIfindex)}, err
}

// oldGID serves rdma-core before version 32, where only sysfs has an entry's type.
func (d *device) oldGID(port uint8, index int) (driver.GIDEntry, error) {
	var e cGIDEntry
	if err := do(verbs.queryGID, d.addr, uintptr(port), uintptr(index), uintptr(unsafe.Pointer(&e.gid))); err != nil {
		return driver.GIDEntry{}, err
	}
	if e.gid == (driver.GID{}) {
		return driver.GIDEntry{}, syscall.ENODATA
	}
	entry := driver.GIDEntry{GID: e.gid}
	dir := filepath.Join(d.sysfs(), "ports", strconv.Itoa(int(port)))
	kind, kindErr := readSysfs(dir, "gid_attrs", "types", strconv.Itoa(index))
	link, linkErr := readSysfs(dir, "link_layer")
	switch {
	case kind == "RoCE v2":
		entry.Type = driver.GIDRoCEv2
	case link == "Ethernet" && !d.iWARP():
		entry.Type = driver.GIDRoCEv1
	}
	return entry, cmp.Or(kindErr, linkErr)
}

func (d *device) GIDsInUse(port uint8) ([]int, error) {
	if verbs.queryGIDTable == 0 {
		return nil, errors.ErrUnsupported
	}
	// The call reads every port, and fails unless all their entries fit.
	const fewEntries, mostEntries = 32, 2048
	for room := fewEntries; room <= mostEntries; room *= 8 {
		table := make([]cGIDEntry, room)
		n := cInt(call(verbs.queryGIDTable, d.addr, uintptr(unsafe.Pointer(&table[0])), uintptr(room), 0, unsafe.Sizeof(table[0])))
		if n < 0 {
			continue
		}
		var indexes []int
		for _, e := range table[:n] {
			if e.portNum == uint32(port) {
				indexes = append(indexes, int(e.gidIndex))
			}
		}
		return indexes, nil
	}
	return nil, syscall.EINVAL
}

func (d *device) EventFD() int { return int(d.c.asyncFd) }

func (d *device) NextEvent() (driver.Event, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if err := outcome(d.frame.try(verbs.getAsyncEvent, d.addr, d.event.address(0))); err != nil {
		return driver.Event{}, err
	}
	c := &d.event.items[0]
	e := driver.Event{Type: driver.EventType(c.eventType)}
	switch e.Type {
	case driver.EventPortActive, driver.EventPortError, driver.EventLIDChange, driver.EventPKeyChange,
		driver.EventSMChange, driver.EventClientReregister, driver.EventGIDChange:
		e.Port = uint8(c.element)
		d.pkeys.forget()
	default:
		subject, _ := d.subjects.Load(c.element)
		e.QP, _ = subject.(driver.QP)
		e.CQ, _ = subject.(driver.CQ)
		e.SRQ, _ = subject.(driver.SRQ)
	}
	d.frame.call(verbs.ackAsyncEvent, d.event.address(0))
	return e, nil
}

// destroy forgets an object first, because its address may at once be reused.
func (d *device) destroy(fn, addr uintptr) error {
	subject, _ := d.subjects.LoadAndDelete(addr)
	err := destroy(fn, addr)
	if err != nil {
		d.subjects.Store(addr, subject)
	}
	return err
}

func (d *device) Close() error {
	d.event.free()
	var err error
	if d.spacer != 0 {
		err = destroy(verbs.destroyCQ, d.spacer)
	}
	presences.Delete(d.addr)
	return errors.Join(err, do(verbs.closeDevice, d.addr), d.stacks.close())
}
