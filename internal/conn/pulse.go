package conn

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	beatsPerTimeout = 8
	// A borrower whose own requests are slow may put off a revocation this many times PeerTimeout.
	maxRevokeTimeouts = 10
)

// pulse is what the watchdog knows of a connection. Its clock counts only the
// ticks that happened, so a process that was itself stopped or starved does
// not blame its peer.
type pulse struct {
	heard, spoke bool // since the last tick
	linkBytes    uint64
	streamed     bool // the link is read and written by goroutines of its own

	age         time.Duration
	silence     time.Duration
	quiet       time.Duration
	sinceNotice time.Duration // that revoked leases are still draining
	revokeStall time.Duration

	grace, peerGrace time.Duration // what each side last asked for, being starved of processors

	bucket, place int // in the watchdog, under its lock; place counts from 1
	ticking       atomic.Bool
}

// beginTick locks c, unless another tick is at it. That one may be stalled, and
// must not gather the watchdog's other goroutines behind it.
func (c *Conn) beginTick() bool {
	if c.ticking.Swap(true) {
		return false
	}
	c.mu.Lock()
	return true
}

func (c *Conn) endTick() {
	c.unlock()
	c.ticking.Store(false)
}

// tick sends a heartbeat if one is due, and ends the connection of a silent peer.
// It sends without allocating, which could wait for a starved garbage collector.
func (c *Conn) tick(elapsed, period, grace time.Duration, gauge *engine.Gauge) {
	timeout := c.env.cfg.PeerTimeout
	if !c.beginTick() {
		return
	}
	c.announceGrace(grace)
	c.listen()
	if worried := max(c.silence, c.revokeStall) > c.pace/4; worried {
		// Whoever should be polling may be waiting for a processor. The poll can
		// stall on another connection's lock, so it is not part of this one's tick.
		c.pump()
		c.endTick()
		polled := c.member.TryDrain()
		if !c.beginTick() {
			return
		}
		if !polled || c.streamed && gauge.Runnable() > 4*runtime.GOMAXPROCS(0) {
			elapsed /= 8
		}
	}
	c.age += elapsed
	c.silence += elapsed
	c.listen()
	if c.revokeStall += elapsed; c.revoking.Len() == 0 {
		c.revokeStall = 0
	}

	// The last sign of life was noted up to a tick late, and so is its absence.
	switch limit := max(timeout, timeout+max(c.grace, c.peerGrace)) - 3*period; { // the sum may overflow
	case c.silence >= limit:
		c.lose(fmt.Errorf("nothing came from it for PeerTimeout (%v): it is frozen, or the path is cut", timeout))
	case c.revokeStall >= limit+3*period,
		c.revoking.Len() > 0 && (c.age-(*c.revoking.At(0)).revokedAt)/maxRevokeTimeouts >= timeout:
		c.lose(errors.New("it did not give back a revoked lease in time"))
	default:
		c.beat(period)
	}
	c.endTick()
}

// listen counts any inbound progress as life.
func (c *Conn) listen() {
	if c.link != nil {
		if n := c.link.Received(); n != c.linkBytes {
			c.linkBytes, c.heard = n, true
		}
	}
	if c.heard {
		c.heard, c.silence = false, 0
	}
}

func (c *Conn) beat(period time.Duration) {
	interval := c.pace / beatsPerTimeout
	if c.quiet += period; c.spoke {
		c.quiet = 0
	}
	if c.sinceNotice += period; c.draining > 0 && c.sinceNotice >= interval && c.control.Len() == 0 {
		c.sinceNotice = 0
		c.tell(wire.Frame{Kind: wire.Draining})
	}
	if c.quiet >= interval {
		c.quiet, c.pingDue = 0, true
	}
	c.pump()
	c.spoke = false
	c.keepSocketAlive(period)
}
