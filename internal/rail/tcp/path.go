package tcp

import (
	"context"
	"fmt"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/rail/software"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// Path is a rail during its handshake. It implements handshake.Path.
type Path struct {
	hubs      *software.Hubs
	caps      rail.Caps
	sock      net.Conn
	exclusive bool
	rail      rail.Rail
}

// Open begins a rail over sock that is guarded by mu. Exclusive says that nobody else has sock.
// Otherwise it stays open until the rail closes, and closing it sooner loses the rail.
func Open(hubs *software.Hubs, mu *sync.Mutex, sock net.Conn, exclusive bool) (*Path, error) {
	caps := rail.Caps{Mutex: mu, MaxFrame: maxFrame, Eager: rail.MaxEager, Buffered: true}
	return &Path{hubs: hubs, caps: caps, sock: sock, exclusive: exclusive}, nil
}

// Offer is empty.
func (*Path) Offer() wire.Offer { return wire.Offer{} }

// Connect has nothing to do.
func (*Path) Connect(wire.Offer) error { return nil }

// Prove takes over the socket, unless it fails.
func (p *Path) Prove(context.Context) (err error) {
	switch c := p.sock.(type) {
	case *net.TCPConn:
		p.rail, err = newSocket(p, c)
	case *net.UnixConn:
		p.rail, err = newSocket(p, c)
	default:
		p.rail, err = newStream(p)
	}
	if err != nil {
		return fmt.Errorf("taking over the socket: %w", err)
	}
	return nil
}

// Rail is valid once Prove has succeeded.
func (p *Path) Rail() rail.Rail { return p.rail }

// Discard closes the rail, if there is one.
func (p *Path) Discard() {
	if p.rail != nil {
		p.rail.Close()
		p.rail = nil
	}
}
