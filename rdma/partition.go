package rdma

import (
	"slices"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/pkey"
)

// PKeys returns an InfiniBand port's partition table, by index, and nil for any other
// port. A key's top bit marks a full member, and an entry with no other bit is empty.
// A change shows after its event has been read, and within ten seconds if that stays unread.
func (d *Device) PKeys(port int) ([]uint16, error) {
	const op = "read partition table"
	if err := d.enter(op); err != nil {
		return nil, err
	}
	defer d.life.done()
	attr, err := d.port(port)
	if err != nil {
		return nil, d.fail(op, err)
	}
	table, err := d.pkeys(port, attr)
	return slices.Clone(table), d.fail(op, err)
}

func (d *Device) pkeys(port int, attr PortAttr) ([]uint16, error) {
	if site, ok := d.drv.(driver.Site); ok && attr.LinkLayer == LinkInfiniBand {
		return site.PKeys(uint8(port))
	}
	return nil, nil
}

// partitions is a queue pair's view of its port's table.
type partitions struct {
	table   []uint16 // nil if the port has none
	index   uint16   // in use since Init
	settled bool     // by the caller, so that Connect has no choice
}

// choose follows an InitAttr. With exact, its PKeyIndex counts even if it is 0.
func (p *partitions) choose(a InitAttr, exact bool) error {
	p.index, p.settled = a.PKeyIndex, exact || a.PKeyIndex != 0 || a.PKey != 0
	switch {
	case a.PKey != 0 && a.PKeyIndex != 0:
		return invalid("PKey and PKeyIndex are both set; give one")
	case exact || a.PKeyIndex != 0 || p.table == nil:
		return nil
	}
	keys, err := pkey.Require(p.table, a.PKey)
	if err != nil {
		return invalid("the port cannot be used: %v", err)
	}
	p.index = p.indexOf(pkey.Best(keys))
	return nil
}

func (p *partitions) indexOf(key uint16) uint16 { return uint16(slices.Index(p.table, key)) }

// offered returns [Endpoint.PKeys].
func (p *partitions) offered() (keys [endpointPKeys]uint16) {
	if p.settled && int(p.index) < len(p.table) {
		keys[0] = p.table[p.index]
	} else {
		copy(keys[:], pkey.Usable(p.table, 0))
	}
	return keys
}

// joinPartition moves a queue pair in StateInit to the partition that the peer will choose too.
func (qp *QP) joinPartition(peer Endpoint) error {
	p := &qp.local.partitions
	offered := p.offered()
	ours, theirs := pkey.Usable(offered[:], 0), pkey.Usable(peer.PKeys[:], 0)
	if ours == nil || theirs == nil || qp.state != StateInit {
		return nil
	}
	key, err := pkey.Agree(ours, theirs)
	if err != nil {
		return explain(syscall.ENETUNREACH, "%v", err)
	}
	index := p.indexOf(key)
	if p.settled || index == p.index {
		return nil
	}
	if err := qp.modify(&driver.QPAttr{State: driver.StateInit, PKeyIndex: index}, driver.AttrPKeyIndex); err != nil {
		return explain(err, "PKeyIndex %d", index)
	}
	p.index = index
	return nil
}
