// Package handshake turns a socket into an agreed connection: the two hellos,
// and then an attempt at each transport that both sides allow until one works.
package handshake

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// MinPeerTimeout bounds how often a peer can ask for heartbeats.
const MinPeerTimeout = 10 * time.Millisecond

// ErrVersion ends the error about a peer that speaks another version of the protocol.
var ErrVersion = errors.New("upgrade the older one")

// Path is one side of an attempt to use a transport.
type Path interface {
	// Offer returns what the peer needs. On the listener it follows Connect.
	Offer() wire.Offer
	// Connect takes the peer's offer, and does not wait for the peer.
	Connect(peer wire.Offer) error
	// Prove returns nil once the path carries traffic, and ends with ctx. For TCP it takes over the socket.
	Prove(ctx context.Context) error
	// Discard frees a path that will not be used.
	Discard()
}

// Socket is what a handshake starts from.
type Socket struct {
	net.Conn
	Dialer bool
	// Exclusive says that no caller has seen the socket, so its descriptor may be taken over.
	Exclusive bool
	// Instance names a listener's runtime to its diallers.
	Instance uint64
	// Behind runs what is left of attempts that were given up, and may outlast Run.
	Behind *sync.WaitGroup
	// DeadPaths spares a dialler the paths that failed it recently.
	DeadPaths *DeadPaths
	// Seat is a listener's, from Serve.
	Seat *Seat
	// Admit, if set, may refuse a dialler whose hello is valid.
	Admit func() error
}

// Side is one end of a handshake.
type Side[P Path] struct {
	Socket
	Hello wire.Hello
	// Missing explains the transports that this side would have preferred, but
	// left out of its hello.
	Missing error
	// HelloTimeout bounds the peer's silence until its hello, and Timeout from then on.
	// Each half may take maxTimeouts times that in all.
	HelloTimeout, Timeout time.Duration
	// Survey begins Verbs, and Open any other transport. They spend the first device resources,
	// and are called only after a valid hello.
	Survey func(peer wire.Hello) (Pairing[P], error)
	Open   func(wire.Transport) (P, error)
}

// Result is a handshake that succeeded.
type Result[P Path] struct {
	Path      P
	Transport wire.Transport
	// Passed holds, for each transport that was tried first, why it was not used.
	Passed map[wire.Transport]error
	Peer   wire.Hello
}

// Run does this side's part. It leaves the socket open, even on failure.
func (s *Side[P]) Run(ctx context.Context) (res Result[P], err error) {
	defer s.Seat.leave()
	x := &exchange{sock: &meter{Conn: s.Conn}}
	err = x.within(ctx, s.HelloTimeout, func(ctx context.Context) (err error) {
		res.Peer, err = s.greet(ctx, x)
		return err
	})
	if err != nil {
		return res, err
	}
	found := false
	err = x.within(ctx, s.Timeout, func(ctx context.Context) error {
		err := s.choose(ctx, x, &res)
		if found = err == nil; found && !s.Dialer {
			_, err = x.readOffer() // the dialler's last word
		}
		s.Seat.leave()
		return err
	})
	if err == nil && s.Dialer {
		err = x.commit(s.Timeout)
	}
	if err == nil && res.Transport == wire.TCP {
		err = res.Path.Prove(ctx)
	}
	if err != nil && found {
		res.Path.Discard()
	}
	return res, err
}

// greet exchanges hellos. The listener answers even a dialler that it refuses,
// so that the reason reaches the person who can act on it.
func (s *Side[P]) greet(ctx context.Context, x *exchange) (wire.Hello, error) {
	ours := s.Hello
	ours.Oldest, ours.Newest = wire.Version, wire.Version
	if s.Dialer {
		if err := x.sendHello(ours); err != nil {
			return wire.Hello{}, err
		}
	}
	peer, err := x.readHello(ctx)
	if err != nil {
		return peer, err
	}
	err = check(ours, peer)
	if s.Dialer {
		return peer, err
	}
	s.Seat.answered()
	s.Seat.await(nil)
	if err == nil && s.Admit != nil {
		if err = s.Admit(); err != nil {
			ours.Refusal = err.Error()
		}
	} else if s.Missing != nil && len(common(ours, peer)) == 0 {
		ours.Refusal = s.Missing.Error()
	}
	return peer, errors.Join(err, x.sendHello(ours))
}

func check(ours, peer wire.Hello) error {
	switch {
	case peer.Oldest > wire.Version || peer.Newest < wire.Version:
		theirs := fmt.Sprintf("versions %d to %d", peer.Oldest, peer.Newest)
		if peer.Oldest == peer.Newest {
			theirs = fmt.Sprintf("version %d", peer.Newest)
		}
		return fmt.Errorf("the peer speaks protocol %s and this side speaks version %d; %w", theirs, wire.Version, ErrVersion)
	case len(common(ours, peer)) == 0:
		err := fmt.Errorf("no transport in common: this side offers %v and the peer %v; allow one at both ends in Config.Transports or VERBENA_TRANSPORTS",
			ours.Transports, peer.Transports)
		if peer.Refusal != "" {
			err = fmt.Errorf("%w (the peer says: %s)", err, peer.Refusal)
		}
		return err
	case peer.Refusal != "":
		return fmt.Errorf("the peer refused the connection: %s", peer.Refusal)
	case peer.ID == ours.ID:
		return fmt.Errorf("%w: its hello has an impossible ID, this side's own, as from an echo server", ErrNotVerbena)
	case peer.MaxMessageSize <= 0 || peer.PeerTimeout < MinPeerTimeout:
		return errors.New("the peer's hello has an impossible message size or timeout")
	}
	return nil
}

// common lists the transports that both allow, in the order of the first.
func common(first, second wire.Hello) (both []wire.Transport) {
	for _, t := range first.Transports {
		if slices.Contains(second.Transports, t) && !slices.Contains(both, t) {
			both = append(both, t)
		}
	}
	return both
}

var errOtherHost = errors.New("the peer is on another host, in another network namespace, or runs as another user")

// choose tries the transports in the dialler's order.
func (s *Side[P]) choose(ctx context.Context, x *exchange, res *Result[P]) error {
	order := common(res.Peer, s.Hello)
	if s.Dialer {
		order = common(s.Hello, res.Peer)
	}
	possible := func(t wire.Transport) bool { return t != wire.SHM || slices.Equal(s.Hello.Host, res.Peer.Host) }
	res.Passed = map[wire.Transport]error{}
	var reasons []error
	for i, t := range order {
		why := errOtherHost
		if possible(t) {
			res.Path, why = s.try(ctx, x, t, res.Peer, slices.ContainsFunc(order[i+1:], possible))
		}
		if why == nil {
			res.Transport = t
			return nil
		}
		res.Passed[t] = why
		reasons = append(reasons, fmt.Errorf("%v: %w", t, why))
		if err := x.err(); err != nil {
			return err
		}
	}
	if s.Dialer {
		for _, t := range order { // with nothing to fall back on, each is worth trying again
			s.DeadPaths.paths.Delete(routeOf(s.Conn, t, res.Peer))
		}
	}
	return fmt.Errorf("no transport worked: %w", errors.Join(reasons...))
}

// try neither hurries nor passes over a transport that no other can follow.
func (s *Side[P]) try(ctx context.Context, x *exchange, t wire.Transport, peer wire.Hello, followed bool) (path P, err error) {
	a := &attempt[P]{Side: s, x: x, transport: t, peer: peer}
	if !s.Dialer || !followed {
		return a.run(ctx)
	}
	a.hurry(ctx)
	r, start := routeOf(s.Conn, t, peer), time.Now()
	if err := s.DeadPaths.check(r); err != nil {
		x.sendRefusal(err)
		return path, err
	}
	if path, err = a.run(ctx); isDead(err) && ctx.Err() == nil {
		s.DeadPaths.remember(r, err, time.Since(start))
	}
	return path, err
}
