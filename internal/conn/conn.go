// Package conn is a connection: one protocol, on top of verbs, for every transport.
//
// A connection has two reliable queue pairs. The main one carries frames, which
// land in pre-posted slots, and all one-sided requests. The bulk one carries
// large messages straight into receives that the peer posts for them, so no
// message needs a remote key or a copy.
//
// One mutex guards a connection. Calls put requests in its queues, completions
// take them out, and after either, pump posts whatever has become possible.
package conn

import (
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// The errors that package runtime exports.
var (
	ErrClosed          = fmt.Errorf("verbena: %w", net.ErrClosed)
	ErrPeerLost        = errors.New("verbena: the peer was lost")
	ErrMessageTooLarge = errors.New("verbena: the message is too large")
)

var errPeerClosed = fmt.Errorf("%w: the peer closed it", ErrClosed)

type state uint8

const (
	open    state = iota
	closing       // no new calls; the Close frames are being exchanged
	ending        // nothing is posted; the queue pairs are being destroyed
	ended
)

// Info describes an established connection.
type Info struct {
	Transport             wire.Transport
	Device                string
	Fallback              error
	LocalAddr, RemoteAddr net.Addr
	TLS                   *tls.ConnectionState
}

// terms are what the two hellos settled.
type terms struct {
	dialer         bool
	id, peerID     uint64
	maxMessageSize int
	pace           time.Duration // the smaller PeerTimeout
}

// queuePair is posted to directly, under the connection's lock and only until the
// state is ending; the teardown, which closes it, begins after that.
type queuePair struct {
	*rdma.QP
	direct driver.QP
}

// Conn is one end of a connection.
type Conn struct {
	terms
	env        *Env
	device     *Device
	member     *engine.Member
	main, bulk queuePair
	ring       ring
	requests   requestCache
	stopped    chan struct{} // closed when the state leaves open
	done       chan struct{} // closed when it reaches ended
	helpers    sync.WaitGroup
	built      atomic.Bool
	setup      sync.Mutex // held while the handshake works on the queue pairs

	// The handshake sets these.
	link  *soft.Link // nil on a kernel device
	iwarp *iwarpState
	sock  net.Conn // nil if the link owns it
	info  Info
	log   *zap.Logger

	mu        sync.Mutex
	state     state
	started   bool
	unflushed bool // the link has queued output
	failNext  bool
	account   credit.Account
	counters  Counters
	timer     *time.Timer   // runs catchUp
	timerSet  time.Duration // what it was last set to; 0 once it has run

	sq      sendQueue
	bounces bounces
	outbound
	inbound
	lender
	borrower
	remoteAllocs
	shutdown
	receiving
	pulse
	probing
	keepAlive keepAlive
}

// unlock writes to the link only after letting go of the lock, so that other
// senders can add their frames to the same write.
func (c *Conn) unlock() {
	flush := c.unflushed
	c.unflushed = false
	c.mu.Unlock()
	if flush {
		c.link.Flush()
	}
}

// Info describes the connection.
func (c *Conn) Info() Info { return c.info }

// Env returns what the connection shares with the others of its runtime.
func (c *Conn) Env() *Env { return c.env }

// MaxMessageSize returns the smaller side's limit.
func (c *Conn) MaxMessageSize() int { return c.maxMessageSize }

// Done is closed once the connection has ended and no request or lease is left.
func (c *Conn) Done() <-chan struct{} { return c.done }

// Err returns why the connection ended, or nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.cause
}

// The high bits of a request's own ID name its queue.
const (
	idMainSend uint32 = iota << 16
	idMainRecv
	idBulkSend
	idBulkRecv
	idProbeRecv
	idIndex = 1<<16 - 1
)

// Complete implements engine.Handler.
func (c *Conn) Complete(cs []driver.Completion) {
	c.mu.Lock()
	for i := range cs {
		if c.deaf {
			break
		}
		w := &cs[i]
		if w.Status != driver.Success {
			c.requestFailed(w)
			continue
		}
		switch index := uint32(w.ID) & idIndex; uint32(w.ID) - index {
		case idMainSend:
			c.retire(index)
		case idMainRecv:
			if err := c.frameArrived(uint8(index), int(w.Bytes)); err != nil {
				c.breach(err)
			}
		case idBulkSend:
			c.partSent()
		case idBulkRecv:
			c.partArrived(int(w.Bytes))
		case idProbeRecv:
			c.probeArrived()
		}
	}
	if c.holdsMessages() {
		c.deliver()
	}
	c.pump()
	c.unlock()
}

// Broken implements engine.Handler.
func (c *Conn) Broken(err error) {
	if c.built.Load() { // until then there is nothing to tear down, and its probe will fail
		c.Lose(err)
	}
}

func (c *Conn) requestFailed(w *driver.Completion) {
	if c.skipped(w) || c.state >= ending {
		return
	}
	if err := c.linkFault(); err != nil {
		c.lose(err)
		return
	}
	if c.link != nil && c.link.Err() != nil {
		// Not wrapped: it may be io.EOF, which here is no orderly end.
		c.lose(errors.New(c.link.Err().Error()))
		return
	}
	c.lose(engine.Failure(w))
}

// pump posts whatever the queues, the credits and the send queue now allow.
func (c *Conn) pump() {
	if c.state >= ending {
		return
	}
	if len(c.pack) > 0 {
		c.postPack()
	}
	if c.state == closing {
		c.advanceClose()
	}
	if len(c.spare) > 0 && c.account.PeerIsShort() && (!c.consuming || len(c.spare) >= repostBatch) {
		c.repost()
	}
	if c.control.Len() > 0 {
		c.postControl()
	}
	if c.keyWork.Len() > 0 {
		c.postKeyWork()
	}
	if c.messages.first != nil {
		c.postMessages()
	}
	if c.transfers.first != nil {
		c.postTransfers()
		c.postMessages() // those that had to follow them
	}
	if c.copying.first != nil {
		c.postChunks()
	}
	if c.supplying.left > 0 {
		c.postPieces()
	}
	if c.granted.Len() > 0 {
		c.postParts()
	}
	if c.awaitingWindow.first != nil || c.awaitingQueue.first != nil {
		c.admitWaiting()
	}
	if c.awaitsBytes() {
		c.watchArrival()
	}
	if c.pingDue || c.account.UpdateDue() {
		c.postUpdate()
	} else if c.account.PeerIsBlocked() {
		c.catchUpIn(blockedPeerDelay)
	}
}

// catchUpIn arranges for catchUp to run within d.
func (c *Conn) catchUpIn(d time.Duration) {
	switch {
	case c.timerSet != 0 && c.timerSet <= d || c.state >= ending:
		return
	case c.timer == nil:
		c.timer = time.AfterFunc(d, c.catchUp)
	default:
		c.timer.Reset(d)
	}
	c.timerSet = d
}

// catchUp does what no completion announces: it takes in what a receiver left or
// had no memory for, posts a frame that is partly filled, and tells a blocked
// sender of room too small to have been worth a frame at once.
func (c *Conn) catchUp() {
	c.mu.Lock()
	c.timerSet, c.consuming = 0, false
	c.deliver()
	if c.noteSlowArrival(); c.account.PeerIsBlocked() {
		c.pingDue = true
	}
	c.pump()
	c.unlock()
}
