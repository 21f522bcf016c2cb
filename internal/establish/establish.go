// Package establish turns a socket into a connection, on the best transport that works.
package establish

import (
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/rail/shm"
	"github.com/verbena-rdma/verbena/internal/rail/software"
	"github.com/verbena-rdma/verbena/internal/rail/tcp"
	"github.com/verbena-rdma/verbena/internal/rail/verbs"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A handshake allows PeerTimeout of silence in each of its halves, but no less than these.
const (
	minHelloTimeout = time.Second
	minSetupTimeout = 10 * time.Second
)

// Config is a runtime's settings of transports, with the defaults filled in.
type Config struct {
	Transports       []wire.Transport
	VerbsBypassesTLS bool // Verbs may be used on a TLS socket
	MaxMessageSize   int
	Verbs            verbs.Config
}

// Transports is the devices and pollers of one runtime.
type Transports struct {
	cfg   Config
	env   *conn.Env
	cards *verbs.Cards
	hubs  *software.Hubs
}

// New opens no device yet.
func New(cfg Config, env *conn.Env) *Transports {
	return &Transports{cfg: cfg, env: env, cards: verbs.New(cfg.Verbs), hubs: software.NewHubs(cfg.Verbs.Poll)}
}

// Close follows the end of every connection.
func (e *Transports) Close() error { return e.cards.Close() }

// path is a rail during its handshake.
type path interface {
	handshake.Path
	Rail() rail.Rail
}

func (e *Transports) open(t wire.Transport, s handshake.Socket) (path, error) {
	if t == wire.SHM {
		return shm.Open(e.hubs, new(sync.Mutex), s.Dialer)
	}
	return tcp.Open(e.hubs, new(sync.Mutex), s.Conn, s.Exclusive)
}

type pairing struct{ *verbs.Pairing }

func (p pairing) Open(pair int) (path, error) { return p.Pairing.Open(pair) }

var errTLS = errors.New("RDMA traffic would bypass this socket's TLS; to accept that, name Verbs in Config.Transports")

// Establish runs the handshake. It owns the socket, and closes it on failure.
func (e *Transports) Establish(ctx context.Context, s handshake.Socket) (*conn.Conn, error) {
	_ = s.SetDeadline(time.Time{}) // one that the caller left would end the connection later
	began, timeout := time.Now(), e.env.Config().PeerTimeout
	offered, missing := e.transportsFor(s.Conn)
	var id [8]byte
	_, _ = rand.Read(id[:])
	hello := wire.Hello{
		ID: binary.LittleEndian.Uint64(id[:]), MaxMessageSize: e.cfg.MaxMessageSize,
		PeerTimeout: timeout, Transports: offered, Instance: s.Instance,
	}
	if slices.Contains(offered, wire.SHM) {
		hello.Host = handshake.Host()
	}
	side := handshake.Side[path]{
		Socket: s, Hello: hello, Missing: missing,
		HelloTimeout: max(timeout, minHelloTimeout), Timeout: max(timeout, minSetupTimeout),
		Open: func(t wire.Transport) (path, error) { return e.open(t, s) },
		Survey: func(peer wire.Hello) (handshake.Pairing[path], error) {
			p, err := e.cards.Survey(verbs.Meeting{
				Dialer: s.Dialer, Local: s.LocalAddr(), Pace: min(timeout, peer.PeerTimeout), Peer: fmt.Sprint(s.RemoteAddr(), " ", peer.Instance),
			})
			return pairing{p}, err
		},
	}
	info := conn.Info{LocalAddr: s.LocalAddr(), RemoteAddr: s.RemoteAddr()}
	res, err := side.Run(ctx)
	if err != nil {
		handshake.HangUp(s.Conn)
		if missing != nil && len(res.Peer.Transports) > 0 && ctx.Err() == nil {
			err = fmt.Errorf("%w (verbs: %w)", err, missing)
		}
		return nil, err
	}
	r := res.Path.Rail()
	info.Transport, info.Device = res.Transport.String(), r.Caps().Device
	info.MaxMessageSize = min(hello.MaxMessageSize, res.Peer.MaxMessageSize)
	if t := handshake.FindTLS(s.Conn); t != nil {
		if state := t.ConnectionState(); state.HandshakeComplete {
			info.TLS = &state
		}
	}
	terms := conn.Terms{Info: info, Dialer: s.Dialer, ID: hello.ID, PeerID: res.Peer.ID, Pace: min(timeout, res.Peer.PeerTimeout), Began: began}
	terms.Avoidable, terms.Fallback = e.fallback(res, missing)
	if res.Transport != wire.TCP {
		terms.Socket = s.Conn
	}
	if p, ok := res.Path.(*verbs.Path); ok {
		src, pair := p.Source()
		r = e.carry(r, pair, src, &terms)
	}
	c, err := e.env.Start(r, terms)
	if err != nil {
		res.Path.Discard()
		handshake.HangUp(s.Conn)
	}
	return c, err
}

// transportsFor returns the transports to offer, and why Verbs is not among them.
func (e *Transports) transportsFor(sock net.Conn) ([]wire.Transport, error) {
	if handshake.Plain(sock) || e.cfg.VerbsBypassesTLS || !slices.Contains(e.cfg.Transports, wire.Verbs) {
		return e.cfg.Transports, nil
	}
	why := errTLS
	if handshake.FindTLS(sock) == nil {
		why = fmt.Errorf("the socket is a %T, which may encrypt as TLS does, and RDMA traffic would bypass that; "+
			"to accept it, name Verbs in Config.Transports", sock)
	}
	return slices.DeleteFunc(slices.Clone(e.cfg.Transports), func(t wire.Transport) bool { return t == wire.Verbs }), why
}
