// Package driver is the small interface between package rdma and the two kinds
// of device: the kernel's, through rdma-core, and the software one.
//
// It has the shape of verbs and uses its numbers, of which package rdma names
// the rest. A failed call returns an error that is, or wraps, the errno that
// libibverbs would give.
//
// The caller keeps these rules, so that a driver needs no lock for them:
// children are closed before their parents; nothing is used during or after its
// Close; and PostSend, PostRecv and Poll are each called by one goroutine at a
// time on any one object. Those three keep none of their arguments and allocate
// nothing. Binds, destinations and the arguments of all other calls come only
// through package rdma, which has checked them against the device's attributes.
package driver

// The vendor IDs of devices that need treatment of their own.
const (
	VendorMellanox  = 0x0002c9
	VendorSoftRoCE  = 0xffffff
	VendorSoftIWARP = 0x626d74
)

// Device is an open device.
type Device interface {
	Attr() (DeviceAttr, error)
	Port(port uint8) (PortAttr, error)
	// GID reads one entry of a port's table. An empty one gives ENODATA.
	GID(port uint8, index int) (GIDEntry, error)
	NewPD() (PD, error)
	NewChannel() (Channel, error)
	// NewCQ makes a completion queue. ch may be nil.
	NewCQ(depth int, ch Channel) (CQ, error)
	// EventFD is a non-blocking descriptor that is readable when NextEvent may succeed.
	EventFD() int
	// NextEvent takes and acknowledges one asynchronous event, or gives EAGAIN.
	NextEvent() (Event, error)
	Close() error
}

// PD is a protection domain.
type PD interface {
	// Register opens buf to the device. The caller keeps buf mapped or pinned
	// until the region is closed.
	Register(buf []byte, access Access) (MR, error)
	// NewWindow makes an unbound type-2 memory window.
	NewWindow() (Window, error)
	NewQP(cfg QPConfig) (QP, error)
	NewSRQ(depth, maxSGE int) (SRQ, error)
	NewAH(path Path) (AH, error)
	Close() error
}

// Channel is a completion channel.
type Channel interface {
	// FD is a non-blocking descriptor that is readable when an event may be waiting.
	FD() int
	// NextEvent takes and acknowledges one event, or gives EAGAIN.
	NextEvent() (CQ, error)
	Close() error
}

// CQ is a completion queue.
type CQ interface {
	// Depth is the number of entries granted, at least as many as were asked for.
	Depth() int
	Poll(into []Completion) (int, error)
	// Arm asks for one event, for the next completion that is added.
	Arm(solicitedOnly bool) error
	Close() error
}

// MR is a registered memory region. Peers and SGEs name its bytes by their
// virtual addresses.
type MR interface {
	LocalKey() uint32
	RemoteKey() uint32
	Close() error
}

// Window is a type-2 memory window, bound by an OpBind request.
type Window interface {
	// RemoteKey is the key of the last bind that was posted, or the first key.
	RemoteKey() uint32
	Close() error
}

// QP is a queue pair.
type QP interface {
	// Number is 0 for a DC target until it is ready to receive.
	Number() uint32
	// Capacity is what was granted, at least what was asked for.
	Capacity() Capacity
	Modify(attr *QPAttr, mask AttrMask) error
	Query() (QPAttr, error)
	// PostSend returns how many requests were posted; those stay live after an error.
	PostSend(reqs []SendRequest) (int, error)
	PostRecv(reqs []RecvRequest) (int, error)
	Close() error
}

// SRQ is a shared receive queue.
type SRQ interface {
	PostRecv(reqs []RecvRequest) (int, error)
	// SetLimit asks for one EventSRQLimit when fewer than n receives are left.
	SetLimit(n int) error
	Close() error
}

// AH is an address handle.
type AH interface {
	Close() error
}
