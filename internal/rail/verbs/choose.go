package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"net"
	"net/netip"
	"slices"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// emulatedMbps is the most that the kernel's emulations are taken to move, whatever their interface does.
const emulatedMbps = 10_000

// port is where a rail's queue pairs are made.
type port struct {
	device   *device
	number   int
	partSize int // the most bytes in one work request of a large message
	gidIndex *int
	addr     netip.Addr // on iWARP, for the connection manager
	pkeys    []uint16   // on InfiniBand, those that may be used
	byLID    bool       // it is on InfiniBand
}

// portID outlasts a device that is replaced.
type portID struct {
	device string
	number int
}

func (p *port) id() portID { return portID{p.device.info.Name, p.number} }

// sighting is a port as it was at one moment.
type sighting struct {
	port
	shown   wire.Port
	indexes []int // the GID of each address in shown
	whyDown error
}

// using returns the port with one of its addresses.
func (s *sighting) using(addr int) port {
	p := s.port
	if p.gidIndex = &s.indexes[addr]; s.shown.Link == wire.IWARP {
		p.addr = s.shown.Addrs[addr].Prefix.Addr()
	}
	return p
}

// CheckDevice returns nil if there is a kernel device, and otherwise why there is none.
func CheckDevice() error {
	_, err := kernelDevices()
	return err
}

func kernelDevices() (names []string, err error) {
	if err := rdma.KernelSupport(); err != nil {
		return nil, err
	}
	devices, err := rdma.Devices()
	if err != nil {
		return nil, err
	}
	for _, d := range devices {
		if !d.Software {
			names = append(names, d.Name)
		}
	}
	if len(names) == 0 {
		return nil, errors.New("this machine has no RDMA device")
	}
	return names, nil
}

func ipOf(socket net.Addr) netip.Addr {
	if tcp, ok := socket.(*net.TCPAddr); ok {
		return tcp.AddrPort().Addr().Unmap().WithZone("")
	}
	return netip.Addr{}
}

// survey looks afresh, since ports flap and GID indexes move. The best come first, and the first is up.
func (c *Cards) survey(socket netip.Addr) (seen []sighting, err error) {
	names := []string{c.cfg.Device}
	if c.cfg.Device == "" {
		if names, err = kernelDevices(); err != nil {
			return nil, err
		}
	}
	var unusable []error
	for _, name := range c.enrol(names) {
		d, err := c.device(name)
		if err != nil {
			unusable = append(unusable, err)
			continue
		}
		for n := 1; n <= d.attr.Ports; n++ {
			if !c.cfg.Ports.Allows(name, n) {
				continue
			}
			s, err := c.examine(d, n, socket)
			if err == nil {
				seen, err = append(seen, s), s.whyDown
			}
			if err != nil {
				unusable = append(unusable, &PortError{portID{name, n}, err})
			}
		}
	}
	slices.SortFunc(seen, func(a, b sighting) int { return comparePorts(&a.shown, &b.shown) })
	if len(seen) == 0 || seen[0].shown.Down {
		return nil, errors.Join(append(unusable, errors.New("no RDMA port is usable"))...)
	}
	return seen, nil
}

// PortError is why a port cannot be used.
type PortError struct {
	id    portID
	Cause error
}

func (e *PortError) Error() string {
	return fmt.Sprintf("%s port %d: %v", e.id.device, e.id.number, e.Cause)
}

func (e *PortError) Unwrap() error { return e.Cause }

// comparePorts leaves equal ports in the order of their names, whatever order they were listed in.
func comparePorts(a, b *wire.Port) int {
	doubtful := func(p *wire.Port) bool { return len(p.Addrs) == 0 || p.Addrs[0].Doubtful }
	return cmp.Or(
		falseFirst(a.Down, b.Down), falseFirst(doubtful(a), doubtful(b)), cmp.Compare(b.Mbps, a.Mbps), cmp.Compare(a.Link, b.Link),
		cmp.Compare(len(a.Device), len(b.Device)), cmp.Compare(a.Device, b.Device), cmp.Compare(a.Number, b.Number))
}

func falseFirst(a, b bool) int {
	switch {
	case a == b:
		return 0
	case b:
		return -1
	}
	return 1
}

// choosePort returns the best port, for a rail whose peer is not known.
func (c *Cards) choosePort() (port, error) {
	seen, err := c.survey(netip.Addr{})
	if err != nil {
		return port{}, err
	}
	return seen[0].using(0), nil
}

// examine fails for a port that would be of no use even if it were up.
func (c *Cards) examine(d *device, number int, socket netip.Addr) (s sighting, err error) {
	attr, err := d.Port(number)
	if err != nil {
		return s, err
	}
	if attr.NoRC {
		return s, errors.New("it has no reliable connections (RC), which the runtime needs; use an InfiniBand, RoCE or iWARP card")
	}
	s.port = port{device: d, number: number, byLID: attr.LinkLayer == rdma.LinkInfiniBand}
	if err := s.admit(attr); err != nil {
		return s, err
	}
	s.shown = wire.Port{Device: d.info.Name, Number: uint8(number), Link: wire.RoCE, Rails: c.loadOf(s.id()), Distance: c.host.distanceTo(d.info.NUMANode)}
	switch {
	case d.info.Software:
		s.shown.Link = wire.Soft
	case d.info.IWARP:
		s.shown.Link = wire.IWARP
	case s.byLID:
		s.shown.Link = wire.InfiniBand
	}
	if attr.State != rdma.PortActive {
		s.shown.Down, s.whyDown = true, fmt.Errorf("it is %v, not active; check its cable and its network interface", attr.State)
		if !s.byLID { // on InfiniBand, the subnet manager has yet to give it a prefix and partitions
			_ = c.findAddrs(&s, socket) // it may have none until it is up
		}
		return s, nil
	}
	if s.shown.Mbps = portMbps(s.id()); d.attr.VendorID == driver.VendorSoftRoCE || d.attr.VendorID == driver.VendorSoftIWARP {
		s.shown.Mbps = min(s.shown.Mbps, emulatedMbps)
	}
	if s.pkeys, err = c.partitionsOf(d, number); err != nil {
		return s, err
	}
	if len(s.pkeys) <= wire.MaxPortPKeys {
		s.shown.PKeys = s.pkeys
	}
	return s, c.findAddrs(&s, socket)
}

// address is one that a port may use.
type address struct {
	wire.PortAddr
	index, rank int // a lower rank reaches more peers
}

// findAddrs gives s its best addresses, with the best of each family among them.
func (c *Cards) findAddrs(s *sighting, socket netip.Addr) error {
	all, err := c.addrsOf(s)
	if err != nil {
		return err
	}
	for i := range all {
		all[i].Socket = all[i].Prefix.Addr() == socket
	}
	slices.SortStableFunc(all, func(a, b address) int {
		return cmp.Or(falseFirst(a.Doubtful, b.Doubtful), falseFirst(b.Socket, a.Socket), a.rank-b.rank)
	})
	for i, a := range all {
		last := len(s.indexes) == wire.MaxPortAddrs-1
		otherFamily := func(b address) bool { return b.Prefix.Addr().Is4() != all[0].Prefix.Addr().Is4() }
		switch {
		case len(s.indexes) == wire.MaxPortAddrs:
		case slices.ContainsFunc(s.shown.Addrs, func(b wire.PortAddr) bool { return b.Prefix == a.Prefix }):
		case last && slices.IndexFunc(all, otherFamily) > i:
		default:
			s.shown.Addrs, s.indexes = append(s.shown.Addrs, a.PortAddr), append(s.indexes, a.index)
		}
	}
	return nil
}

// addrsOf returns at least one address, or an error.
func (c *Cards) addrsOf(s *sighting) (all []address, err error) {
	const subnetPrefixBits = 64
	table, err := s.device.GIDs(s.number)
	if err != nil {
		return nil, err
	}
	// A path holds its GID index in one byte.
	table = slices.DeleteFunc(table, func(e rdma.GIDEntry) bool { return e.Index > math.MaxUint8 })
	if len(table) == 0 {
		return nil, errors.New("it has no GID; bring its network interface up and give it an address")
	}
	if want := c.cfg.GIDIndex; want != nil {
		i := slices.IndexFunc(table, func(e rdma.GIDEntry) bool { return e.Index == *want })
		if i < 0 {
			return nil, fmt.Errorf("GID index %d is empty; the table holds %v", *want, table)
		}
		table = table[i:][:1]
	}
	add := func(index, rank int, prefix netip.Prefix, doubtful bool) {
		if rank *= 2; !prefix.Addr().Is4() {
			rank++
		}
		all = append(all, address{wire.PortAddr{Prefix: prefix, Doubtful: doubtful}, index, rank})
	}
	switch first := table[0]; s.shown.Link {
	case wire.IWARP:
		prefixes, err := interfaceAddrs(first.GID)
		for _, prefix := range prefixes {
			add(first.Index, 0, prefix, false)
		}
		return all, err
	case wire.InfiniBand, wire.Soft:
		addr := first.GID.Addr()
		add(first.Index, 0, netip.PrefixFrom(addr, min(subnetPrefixBits, addr.BitLen())), false)
		return all, nil
	}
	for _, e := range table {
		addr, rank := e.GID.Addr(), 0
		switch {
		case e.Type != rdma.GIDRoCEv2:
			rank = 3
		case addr.IsLinkLocalUnicast():
			rank = 2
		case e.Foreign:
			rank = 1
		}
		add(e.Index, rank, c.host.subnetOf(addr), rank > 0)
	}
	return all, nil
}
