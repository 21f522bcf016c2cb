package wire

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
)

// The bounds of a list of ports.
const (
	MaxPorts     = 32
	MaxPortAddrs = 4
	MaxPortPKeys = 16

	maxDeviceName = 63              // as in the kernel
	maxPortBytes  = MaxRecord - 128 // the rest is for the record's other fields
)

// Link is a kind of network. Only ports of one kind can reach each other.
type Link uint8

// The links, best first.
const (
	InfiniBand Link = iota + 1
	RoCE
	IWARP
	Soft
)

func (l Link) String() string {
	switch l {
	case InfiniBand:
		return "InfiniBand"
	case RoCE:
		return "Ethernet (RoCE)"
	case IWARP:
		return "iWARP"
	case Soft:
		return "software"
	}
	return fmt.Sprintf("link %d", uint8(l))
}

// Port is what one end tells the other of a port that it may use.
type Port struct {
	Device   string
	Number   uint8
	Link     Link
	Down     bool
	Distance uint8  // from the process's processors, as the kernel counts between NUMA nodes
	Mbps     uint32 // 0: unknown
	Rails    uint32 // that its runtime has on it
	Addrs    []PortAddr
	PKeys    []uint16 // none if they are unknown, or more than MaxPortPKeys
}

// PortAddr is an address with the length of its subnet. On InfiniBand it is the GID.
type PortAddr struct {
	Prefix   netip.Prefix
	Socket   bool // the handshake's socket has it
	Doubtful bool // it is link-local, RoCE v1, or of another network namespace
}

// Name returns the device's name, and the port's number unless that is 1.
func (p *Port) Name() string {
	if p.Number == 1 {
		return p.Device
	}
	return fmt.Sprintf("%s:%d", p.Device, p.Number)
}

const (
	portHeadSize = 15
	portAddrSize = 18
)

func flag(set bool) byte {
	if set {
		return 1
	}
	return 0
}

func (p *Port) appendTo(b []byte) []byte {
	name := p.Device[:min(len(p.Device), maxDeviceName)]
	b = append(b, byte(len(name)), byte(len(p.Addrs)), byte(len(p.PKeys)), p.Number, byte(p.Link), flag(p.Down), p.Distance)
	b = append(le.AppendUint32(le.AppendUint32(b, p.Mbps), p.Rails), name...)
	for _, a := range p.Addrs {
		raw := a.Prefix.Addr().As16()
		b = append(append(b, raw[:]...), byte(a.Prefix.Bits()), flag(a.Socket)|flag(a.Doubtful)<<1)
	}
	for _, key := range p.PKeys {
		b = le.AppendUint16(b, key)
	}
	return b
}

func encodePorts(ports []Port) (b []byte) {
	for i := range ports {
		b = ports[i].appendTo(b)
	}
	return b
}

// FitPorts returns as many of the first ports as one offer holds, and as the peer will decode them.
func FitPorts(ports []Port) ([]Port, error) {
	var b []byte
	for i := range min(len(ports), MaxPorts) {
		longer := ports[i].appendTo(b)
		if len(longer) > maxPortBytes {
			break
		}
		b = longer
	}
	return decodePorts(b)
}

var errPorts = errors.New("the list of ports in a handshake record is malformed, or over its limits")

func decodePorts(b []byte) (ports []Port, err error) {
	for len(b) > 0 {
		if len(b) < portHeadSize || len(ports) == MaxPorts {
			return nil, errPorts
		}
		name, addrs, keys := int(b[0]), int(b[1]), int(b[2])
		if name > maxDeviceName || addrs > MaxPortAddrs || keys > MaxPortPKeys || len(b) < portHeadSize+name+addrs*portAddrSize+2*keys {
			return nil, errPorts
		}
		p := Port{
			Number: b[3], Link: Link(b[4]), Down: b[5] != 0, Distance: b[6], Mbps: le.Uint32(b[7:]), Rails: le.Uint32(b[11:]),
			Device: harmlessName(b[portHeadSize:][:name]),
		}
		for b = b[portHeadSize+name:]; len(p.Addrs) < addrs; b = b[portAddrSize:] {
			prefix := netip.PrefixFrom(netip.AddrFrom16([16]byte(b)).Unmap(), int(b[16]))
			if !prefix.IsValid() {
				return nil, errPorts
			}
			p.Addrs = append(p.Addrs, PortAddr{Prefix: prefix, Socket: b[17]&1 != 0, Doubtful: b[17]&2 != 0})
		}
		for ; len(p.PKeys) < keys; b = b[2:] {
			p.PKeys = append(p.PKeys, le.Uint16(b))
		}
		ports = append(ports, p)
	}
	return ports, nil
}

// harmlessName keeps what can mean nothing to a terminal, a log or a metric's label.
func harmlessName(raw []byte) string {
	name := slices.Clone(raw)
	for i, c := range name {
		if letter := c | ' '; (letter < 'a' || letter > 'z') && strings.IndexByte("0123456789_-.", c) < 0 {
			name[i] = '?'
		}
	}
	return string(name)
}
