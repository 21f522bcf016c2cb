package runtime

import (
	"crypto/tls"
	"net"

	"github.com/verbena-rdma/verbena/internal/conn"
)

// Conn is a connection to one peer.
type Conn conn.Conn

func (c *Conn) impl() *conn.Conn { return (*conn.Conn)(c) }

// Info describes a connection.
type Info struct {
	Transport             Transport
	Device                string // "soft0" for SHM and TCP
	Fallback              error  // why a better transport was not used
	LocalAddr, RemoteAddr net.Addr
	TLS                   *tls.ConnectionState // nil if the socket does not speak TLS
	MaxMessageSize        int                  // the smaller side's
}

// Info describes the connection, also after it has ended.
func (c *Conn) Info() Info {
	i := c.impl().Info()
	return Info{Transport(i.Transport.String()), i.Device, i.Fallback, i.LocalAddr, i.RemoteAddr, i.TLS, c.impl().MaxMessageSize()}
}

// Done is closed when the connection has ended, and its requests and leases
// with it. Messages that had arrived can still be received.
func (c *Conn) Done() <-chan struct{} { return c.impl().Done() }

// Err is nil while the connection is usable. Then it is [ErrClosed] after this
// side's Close, [io.EOF] after the peer's, or an error that matches [ErrPeerLost].
func (c *Conn) Err() error { return c.impl().Err() }

// Close fails blocked calls with [ErrClosed], and waits, up to PeerTimeout,
// until the peer's runtime has every message whose Send returned nil. Only then
// does it return nil. Messages that this side has not received are dropped, as
// are async requests that were not yet posted: their futures say so.
func (c *Conn) Close() error { return c.impl().Close() }
