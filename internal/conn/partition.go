package conn

import (
	"github.com/verbena-rdma/verbena/internal/pkey"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// partitionsOf returns the keys that an InfiniBand port may offer, and nil for any other port.
func (e *Env) partitionsOf(d *Device, port int) ([]uint16, error) {
	table, err := d.PKeys(port)
	if table == nil {
		return nil, err
	}
	keys, err := pkey.Require(table, e.cfg.Partition)
	return keys[:min(len(keys), wire.MaxPKeys)], err
}

// partition returns the key that the connection uses, or 0 if the port has none.
func (p *path) partition() (uint16, error) {
	switch {
	case len(p.pkeys) == 0:
		return 0, nil
	case len(p.peer.PKeys) == 0:
		return pkey.Best(p.pkeys), nil
	}
	return pkey.Agree(p.pkeys, p.peer.PKeys)
}
