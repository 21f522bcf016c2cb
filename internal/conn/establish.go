package conn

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

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A handshake allows PeerTimeout of silence in each of its halves, but no less than these.
const (
	minHelloTimeout = time.Second
	minSetupTimeout = 10 * time.Second
)

// Socket is what a connection starts from.
type Socket struct {
	net.Conn
	Dialer bool
	// Exclusive says that no caller has seen the socket, so its descriptor may be taken over.
	Exclusive bool
	// Admit, if set, may refuse a dialler whose hello is valid.
	Admit func() error
	// Instance names a listener's runtime to its diallers.
	Instance uint64
	// These are as in handshake.Side.
	Behind    *sync.WaitGroup
	DeadPaths *handshake.DeadPaths
	Seat      *handshake.Seat
}

var errTLS = errors.New("RDMA traffic would bypass this socket's TLS; to accept that, name Verbs in Config.Transports")

// Establish runs the handshake. It owns the socket, and closes it on failure.
func (e *Env) Establish(ctx context.Context, s Socket) (*Conn, error) {
	_ = s.SetDeadline(time.Time{}) // one that the caller left would end the connection later
	began := time.Now()
	offered, missing := e.transportsFor(s.Conn)
	var id [8]byte
	_, _ = rand.Read(id[:])
	hello := wire.Hello{
		ID: binary.LittleEndian.Uint64(id[:]), MaxMessageSize: e.cfg.MaxMessageSize,
		PeerTimeout: e.cfg.PeerTimeout, Transports: offered, Instance: s.Instance,
	}
	if slices.Contains(offered, wire.SHM) {
		hello.Host = handshake.Host()
	}
	side := handshake.Side[*path]{
		Socket: s.Conn, Dialer: s.Dialer, Hello: hello, Missing: missing, Admit: s.Admit,
		Behind: s.Behind, DeadPaths: s.DeadPaths, Seat: s.Seat,
		HelloTimeout: max(e.cfg.PeerTimeout, minHelloTimeout), Timeout: max(e.cfg.PeerTimeout, minSetupTimeout),
		Open: func(t wire.Transport, peer wire.Hello) (*path, error) {
			return e.openPath(t, s, terms{
				dialer: s.Dialer, id: hello.ID, peerID: peer.ID,
				maxMessageSize: min(hello.MaxMessageSize, peer.MaxMessageSize), pace: min(hello.PeerTimeout, peer.PeerTimeout),
			})
		},
	}
	info := Info{LocalAddr: s.LocalAddr(), RemoteAddr: s.RemoteAddr()}
	res, err := side.Run(ctx)
	if err != nil {
		hangUp(s.Conn)
		if missing != nil && len(res.Peer.Transports) > 0 && ctx.Err() == nil {
			err = fmt.Errorf("%w (verbs: %w)", err, missing)
		}
		return nil, err
	}
	c := res.Path.conn
	info.Transport, info.Device, info.Fallback = res.Transport, c.device.info.Name, e.fallback(res, missing)
	if t := handshake.FindTLS(s.Conn); t != nil {
		if state := t.ConnectionState(); state.HandshakeComplete {
			info.TLS = &state
		}
	}
	c.start(s.Conn, info, began)
	return c, nil
}

// transportsFor returns the transports to offer, and why Verbs is not among them.
func (e *Env) transportsFor(sock net.Conn) ([]wire.Transport, error) {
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

// fallback says why each transport that this side prefers was not used.
func (e *Env) fallback(res handshake.Result[*path], missing error) (all error) {
	for _, t := range e.cfg.Transports[:slices.Index(e.cfg.Transports, res.Transport)] {
		why := res.Passed[t]
		switch {
		case why != nil:
		case t == wire.Verbs && missing != nil:
			why = missing
		case slices.Contains(res.Peer.Transports, t):
			why = fmt.Errorf("the dialler prefers %v", res.Transport)
		default:
			why = errors.New("the peer does not offer it")
		}
		if all == nil {
			all = fmt.Errorf("%v: %w", t, why)
		} else {
			all = fmt.Errorf("%w; %v: %w", all, t, why)
		}
	}
	return all
}

// start hands the connection to the application. The peer may have used and
// even closed it already.
func (c *Conn) start(sock net.Conn, info Info, began time.Time) {
	log := c.env.cfg.Log.With(zap.Stringer("transport", info.Transport), zap.String("device", info.Device),
		zap.Stringer("local", info.LocalAddr), zap.Stringer("remote", info.RemoteAddr))
	log.Info("connection established")
	if info.Fallback != nil {
		log.Warn("fell back from a better transport", zap.Error(info.Fallback))
	}

	c.mu.Lock()
	c.info, c.log, c.started = info, log, true
	if info.Fallback != nil {
		c.counters.Fallbacks++
	}
	live := c.state < ending
	if live {
		startWatching(c)
		if info.Transport != wire.TCP {
			c.sock = sock
			c.helpers.Go(func() { c.watchSocket(began) })
		}
	}
	c.mu.Unlock()
	if !live && info.Transport != wire.TCP {
		hangUp(sock)
	}
}
