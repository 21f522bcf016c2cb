package conn

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	beatsPerTimeout = 8
	// However busy a peer is, it gets only this many times PeerTimeout to give back a lease or to close.
	maxTimeouts = 100
	// Heartbeats and their acknowledgements put less than this on a link in one PeerTimeout.
	busyLinkBytes = 4 << 10
)

// pulse is what the watchdog knows of a connection. Its clock counts only the
// ticks that happened, so a process that was itself stopped or starved does
// not blame its peer.
type pulse struct {
	heard, spoke bool // since the last tick
	linkBytes    uint64
	busyAt       uint64 // linkBytes when they last counted as work
	busy         bool   // since the last Busy frame
	streamed     bool   // the link is read and written by goroutines of its own

	age         time.Duration
	silence     time.Duration
	quiet       time.Duration
	sinceNotice time.Duration // that this side is busy
	stall       time.Duration // of a revocation or a Close, with neither side busy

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
func (c *Conn) tick(elapsed, period, grace time.Duration) {
	if !c.beginTick() {
		return
	}
	c.announceGrace(grace)
	c.listen()
	if worried := max(c.silence, c.stall) > c.pace/4; worried {
		// Whoever should be polling may be waiting for a processor. The poll can
		// stall on another connection's lock, so it is not part of this one's tick.
		c.pump()
		c.endTick()
		polled := c.member.TryDrain()
		if !c.beginTick() {
			return
		}
		if !polled {
			elapsed /= 8
		}
	}
	c.age += elapsed
	c.silence += elapsed
	c.stall += elapsed
	c.listen()
	if err := c.overdue(period); err != nil {
		c.lose(err)
	} else {
		c.beat(period)
	}
	c.endTick()
}

// overdue says why the peer must be given up, if it must.
func (c *Conn) overdue(period time.Duration) error {
	timeout := c.env.cfg.PeerTimeout
	// A pause may begin just before a heartbeat is due, and either side's tick may
	// add a period. A loss still takes under 1.25 timeouts.
	allowance := c.pace/beatsPerTimeout + 2*period + max(c.grace, c.peerGrace)
	late := func(since time.Duration) bool {
		return c.stall-allowance >= timeout || (c.age-since)/maxTimeouts >= timeout
	}
	switch {
	case c.silence-allowance >= timeout:
		return fmt.Errorf("nothing came from it for PeerTimeout (%v): it is frozen, or the path is cut", timeout)
	case c.revoking.Len() > 0 && late((*c.revoking.At(0)).revokedAt):
		return errors.New("it did not give back a revoked lease in time")
	case c.state == closing && late(c.stoppedAt):
		return fmt.Errorf("it did not finish closing: it may pause for PeerTimeout (%v), and take %d times that in all", timeout, maxTimeouts)
	}
	return nil
}

// listen counts any inbound progress as life. It also notes work under way, behind
// which a Revoke, a Close or their answer may be waiting on a slow link.
func (c *Conn) listen() {
	if c.link != nil {
		if n := c.link.Received(); n != c.linkBytes {
			if !c.heard {
				c.stall = 0 // it is in the middle of a frame, or waits for credit that we have sent
			}
			c.linkBytes, c.heard = n, true
		}
	}
	if c.heard {
		c.heard, c.silence = false, 0
	}
	if len(c.live) > 0 || c.filling.Len() > 0 || c.linkBytes-c.busyAt >= busyLinkBytes {
		c.busy, c.busyAt, c.stall = true, c.linkBytes, 0
	} else if c.revoking.Len() == 0 && c.state == open {
		c.stall = 0
	}
}

// beat keeps the gaps between this side's frames within an eighth of the pace.
func (c *Conn) beat(period time.Duration) {
	interval := c.pace / beatsPerTimeout
	if c.quiet += period; c.spoke {
		c.quiet = period // it may have been just after the last tick
	}
	if c.sinceNotice += period; c.busy && c.sinceNotice >= interval && c.control.Len() == 0 {
		c.sinceNotice, c.busy = 0, false
		c.tell(wire.Frame{Kind: wire.Busy})
	}
	if c.quiet+period > interval {
		c.quiet, c.pingDue = 0, true
	}
	if c.pump(); c.pingDue && c.quiet == 0 && c.link != nil {
		c.beatLink()
	}
	c.spoke = false
	c.keepSocketAlive(period)
}
