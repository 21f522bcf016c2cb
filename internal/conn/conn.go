// Package conn is a connection: messages, transfers, leases, liveness and closing,
// over a rail of any kind.
//
// Its parts each own their state, and share the rail's mutex. Calls put requests in
// a part's queues, the rail's news takes them out, and after either, pump posts
// whatever has become possible.
package conn

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/rail"
)

// The errors that package runtime exports.
var (
	ErrClosed          = fmt.Errorf("verbena: %w", net.ErrClosed)
	ErrPeerLost        = errors.New("verbena: the peer was lost")
	ErrMessageTooLarge = errors.New("verbena: the message is too large")
)

// Info describes a connection.
type Info struct {
	Transport, Device     string
	Fallback              error
	LocalAddr, RemoteAddr net.Addr
	TLS                   *tls.ConnectionState
	MaxMessageSize        int
}

// Terms are what a handshake settled.
type Terms struct {
	Info
	Dialer     bool
	ID, PeerID uint64
	Pace       time.Duration // the smaller PeerTimeout
	Avoidable  bool          // the Fallback is worth a warning

	// Socket, if the rail has not taken it over, is kept open and watched. It was idle at Began.
	Socket net.Conn
	Began  time.Time
}

// Conn is one end of a connection.
type Conn struct {
	terms Terms
	env   *Env
	log   *zap.Logger
	mu    *sync.Mutex
	group *engine.Group
	// These serve what needs no mutex, since the line's rail may come to be wrapped.
	base   rail.Rail
	caps   *rail.Caps
	bundle rail.Bundle // base, if it is one

	line      line
	out       sender
	in        receiver
	transfers transfers
	requests  requests
	lender    lease.Lender
	borrower  lease.Borrower
	allocs    lease.Allocs
	life      life
	pulse     pulse
	counters  Counters

	timer    *time.Timer   // runs catchUp
	timerSet time.Duration // what it was last set to; 0 once it has run
}

// Start makes a connection of a rail. It owns the rail and the socket, unless it fails.
// The peer may have used and even closed the connection already.
func (e *Env) Start(r rail.Rail, t Terms) (*Conn, error) {
	caps := r.Caps()
	c := &Conn{terms: t, env: e, mu: caps.Mutex, group: caps.Group, base: r, caps: caps}
	c.log = e.cfg.Log.With(zap.String("transport", t.Transport), zap.String("device", t.Device),
		zap.Stringer("local", t.LocalAddr), zap.Stringer("remote", t.RemoteAddr))
	c.bundle, _ = r.(rail.Bundle)
	c.line.init(c, r)
	c.out.init(c)
	c.in.c, c.transfers.c, c.requests.c, c.pulse.c = c, c, c, c
	c.pulse.keepAlive.sock = t.Socket
	c.life.init(c)
	host := (*leaseHost)(c)
	c.lender.Init(host, r, t.ID)
	c.borrower.Init(host, caps, t.PeerID)
	c.allocs.Init(&c.lender, &c.borrower, e.Heap, e.cfg.RemoteAllocLimit)

	c.mu.Lock()
	if err := e.add(c); err != nil {
		c.mu.Unlock()
		return nil, err
	}
	if t.Fallback != nil {
		c.counters.Fallbacks++
	}
	startWatching(c)
	if t.Socket != nil {
		c.life.helpers.Go(c.watchSocket)
	}
	r.Start((*owner)(c))
	(*owner)(c).Progress()
	c.unlock()

	c.log.Info("connection established")
	if t.Avoidable {
		c.log.Warn("fell back from a better transport", zap.Error(t.Fallback))
	}
	return c, nil
}

// Info describes the connection.
func (c *Conn) Info() Info { return c.terms.Info }

// Env returns what the connection shares with the others of its runtime.
func (c *Conn) Env() *Env { return c.env }

// unlock flushes only after letting go of the mutex, so that other senders can
// add their frames to the same write.
func (c *Conn) unlock() {
	if !c.line.unflushed {
		c.mu.Unlock()
		return
	}
	c.line.unflushed = false
	c.mu.Unlock()
	c.base.Flush()
}

// owner is the connection as its rail sees it.
type owner Conn

func (o *owner) Progress() {
	c := (*Conn)(o)
	c.line.takeFrames()
	c.pump()
	if c.life.running() {
		c.pulse.watchArrival()
	}
}

func (o *owner) HasWork() bool { return (*Conn)(o).hasWork() || o.pulse.awaitedSince != 0 }

func (o *owner) Lose(err error) { o.life.lose(err) }

func (c *Conn) hasWork() bool {
	return c.life.state != open || c.in.inbox.Len() > 0 || c.lender.HasWork() || c.line.hasWork() || c.out.hasWork() || c.transfers.hasWork()
}

// pump does whatever the queues, the credit and the rail now allow.
func (c *Conn) pump() {
	if !c.hasWork() {
		return
	}
	c.in.advance()
	if !c.life.running() {
		c.life.releaseIfDrained()
		return
	}
	c.lender.Post()
	c.line.postControl()
	c.out.post()
	c.transfers.post()
	if c.life.state == closing {
		c.life.advanceClose()
	}
	c.line.postControl()
	c.line.returnCredit()
}

// catchUpIn arranges for catchUp to run within d.
func (c *Conn) catchUpIn(d time.Duration) {
	switch {
	case c.timerSet != 0 && c.timerSet <= d || !c.life.running():
		return
	case c.timer == nil:
		c.timer = time.AfterFunc(d, c.catchUp)
	default:
		c.timer.Reset(d)
	}
	c.timerSet = d
}

// catchUp does what no news announces: it takes in what there was no memory for,
// and tells a blocked sender of credit too small to have been worth a frame at once.
func (c *Conn) catchUp() {
	c.mu.Lock()
	defer c.unlock()
	if c.timerSet = 0; c.life.running() {
		c.in.retry()
		c.pulse.noteSlowArrival()
		c.line.unblockPeer()
		c.pump()
	}
}
