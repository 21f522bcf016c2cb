package driver

// Info describes a device that has not been opened. It converts to rdma.DeviceInfo.
type Info struct {
	Name     string
	GUID     uint64
	Software bool
	IWARP    bool
	NUMANode int // -1: unknown
}

// DeviceAttr holds a device's identity and limits. It converts to rdma.DeviceAttr.
type DeviceAttr struct {
	Firmware           string
	VendorID, PartID   uint32
	Ports              int
	MaxMRSize          uint64
	MaxQP, MaxQPDepth  int
	MaxSGE, MaxReadSGE int
	MaxCQ, MaxCQDepth  int
	MaxMR, MaxPD       int
	MaxSRQ             int
	MaxSRQDepth        int
	MaxSRQSGE          int
	MaxReadsServed     int // reads and atomics that one QP answers at once
	MaxReadsIssued     int // and that it may have in flight
	Atomics            bool
	Windows            bool // type 2
	SafeWindows        bool // and their bounds are enforced
	DC                 bool
}

// PortState is ibv_port_state.
type PortState uint8

// PortActive is the state that carries traffic.
const PortActive PortState = 4

// LinkLayer is what a port is plugged into.
type LinkLayer uint8

// The link layers.
const (
	LinkUnspecified LinkLayer = iota
	LinkInfiniBand
	LinkEthernet
)

// PortAttr describes a port. MTUs are in bytes.
type PortAttr struct {
	State             PortState
	LinkLayer         LinkLayer
	MaxMTU, ActiveMTU int
	LID               uint16
	GIDTableLen       int
	MaxMessageSize    uint32
	NeedsGRH, NoRC    bool
}

// GID is a port's global address.
type GID [16]byte

// GIDType is ibv_gid_type.
type GIDType uint8

// The kinds of GID on Ethernet. InfiniBand's is 0.
const (
	GIDRoCEv1 GIDType = iota + 1
	GIDRoCEv2
)

// GIDEntry is one entry of a port's GID table.
type GIDEntry struct {
	GID     GID
	Type    GIDType
	IfIndex int // of the network interface; 0: none
}

// Access is ibv_access_flags.
type Access uint32

// The rights to memory.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	WindowBind

	RelaxedOrdering Access = 1 << 20 // of a region; a device that lacks it ignores it
)

// EventType is ibv_event_type.
type EventType uint8

// The events that a driver raises or looks into.
const (
	EventCQError            EventType = 0
	EventQPFatal            EventType = 1
	EventQPRequestError     EventType = 2
	EventQPAccessError      EventType = 3
	EventPortActive         EventType = 9
	EventPortError          EventType = 10
	EventLIDChange          EventType = 11
	EventPKeyChange         EventType = 12
	EventSMChange           EventType = 13
	EventSRQLimit           EventType = 15
	EventLastRequestReached EventType = 16
	EventClientReregister   EventType = 17
	EventGIDChange          EventType = 18
)

// Event is an asynchronous event. At most one of its subjects is set.
type Event struct {
	Type EventType
	Port uint8
	QP   QP
	CQ   CQ
	SRQ  SRQ
}
