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
	// Heartbeats put less than this on a rail in one PeerTimeout.
	busyBytes = 4 << 10
	// What a burst of messages has left is freed when it has been unused for this long.
	idlePeriod = time.Second
)

// pulse is what the watchdog knows of a connection. Its clock counts only the
// ticks that happened, so a process that was itself stopped or starved does
// not blame its peer.
type pulse struct {
	c      *Conn
	heard  uint64 // the rail's count
	busyAt uint64 // what it was when it last counted as work
	busy   bool   // since the last Busy frame

	age         time.Duration
	closingAt   time.Duration
	idleAt      time.Duration
	silence     time.Duration
	quiet       time.Duration
	sinceNotice time.Duration // that this side is busy
	stall       time.Duration // of a revocation or a Close, with neither side busy

	grace, peerGrace time.Duration // what each side last asked for, being starved of processors

	awaitedSince time.Duration // the uptime of the last Receiving frame sent, or of the wait's start; 0 with none
	noticesHeard uint64        // the peer's Receiving frames

	keepAlive keepAlive
	bucket    *bucket // of the watchdog
	ticking   atomic.Bool
}

// noteWork excuses the peer's delay so far.
func (p *pulse) noteWork() { p.stall = 0 }

func (p *pulse) noteClosing() { p.closingAt = p.age }

func (p *pulse) noticeArrived(f *wire.Frame) {
	switch f.Kind {
	case wire.Starved:
		p.peerGrace = time.Duration(min(f.Size, uint64(maxGrace.Milliseconds()))) * time.Millisecond
	case wire.Receiving:
		p.noticesHeard++
	default:
		p.noteWork()
	}
}

// beginTick locks the connection, unless it is ending or another tick is at it. That
// one may be stalled, and must not gather the watchdog's other goroutines behind it.
func (p *pulse) beginTick() bool {
	if p.ticking.Swap(true) {
		return false
	}
	if p.c.mu.Lock(); !p.c.life.running() {
		p.endTick()
		return false
	}
	return true
}

func (p *pulse) endTick() {
	p.c.unlock()
	p.ticking.Store(false)
}

// tick sends a heartbeat if one is due, and ends the connection of a silent peer.
// It sends without allocating, which could wait for a starved garbage collector.
func (p *pulse) tick(elapsed, period, grace time.Duration) {
	c := p.c
	if !p.beginTick() {
		return
	}
	p.announceGrace(grace)
	p.listen()
	if worried := max(p.silence, p.stall) > c.terms.Pace/4; worried {
		// Whoever should be polling may be waiting for a processor. The poll can
		// stall on another connection's lock, so it is not part of this one's tick.
		c.pump()
		p.endTick()
		polled := c.group.TryDrain()
		if !p.beginTick() {
			return
		}
		if !polled {
			elapsed /= 8
		}
	}
	p.age += elapsed
	p.silence += elapsed
	p.stall += elapsed
	p.listen()
	if err := p.overdue(period); err != nil {
		c.life.lose(err)
	} else {
		p.beat(period)
	}
	p.endTick()
}

// overdue says why the peer must be given up, if it must.
func (p *pulse) overdue(period time.Duration) error {
	c := p.c
	timeout := c.env.cfg.PeerTimeout
	// A pause may begin just before a heartbeat is due, and either side's tick may
	// add a period. A loss still takes under 1.25 timeouts.
	allowance := c.terms.Pace/beatsPerTimeout + 2*period + max(p.grace, p.peerGrace)
	late := func(since time.Duration) bool {
		return p.stall-allowance >= timeout || (p.age-since)/maxTimeouts >= timeout
	}
	switch revokedAt, revoking := c.lender.Revoking(); {
	case p.silence-allowance >= timeout:
		return fmt.Errorf("nothing came from it for PeerTimeout (%v): it is frozen, or the path is cut%s", timeout, p.railTrouble())
	case revoking && late(revokedAt):
		return errors.New("it did not give back a revoked lease in time")
	case c.life.state == closing && late(p.closingAt):
		return fmt.Errorf("it did not finish closing: it may pause for PeerTimeout (%v), and take %d times that in all", timeout, maxTimeouts)
	}
	return nil
}

// railTrouble names the first rail that is down, as text: its cause is not the connection's.
func (p *pulse) railTrouble() string {
	if b := p.c.bundle; b != nil {
		for _, s := range b.Status() {
			if s.Err != nil {
				return fmt.Sprintf("; the rail on %s was lost: %v", s.Device, s.Err)
			}
		}
	}
	return ""
}

// listen counts any inbound progress as life. It also notes work under way, behind
// which a Revoke, a Close or their answer may be waiting on a slow link.
func (p *pulse) listen() {
	c := p.c
	if heard, midway := c.line.rail.Heard(); heard != p.heard {
		if p.heard, p.silence = heard, 0; midway {
			p.noteWork()
		}
	}
	if c.requests.count() > 0 || c.in.isArriving() || p.heard-p.busyAt >= busyBytes {
		p.busy, p.busyAt, p.stall = true, p.heard, 0
	} else if _, revoking := c.lender.Revoking(); !revoking && c.life.state == open {
		p.stall = 0
	}
}

// beat keeps the gaps between this side's frames within an eighth of the pace.
func (p *pulse) beat(period time.Duration) {
	c := p.c
	interval := c.terms.Pace / beatsPerTimeout
	if p.quiet += period; c.line.hasSpoken() {
		p.quiet = period // it may have been just after the last tick
	}
	if p.sinceNotice += period; p.busy && p.sinceNotice >= interval && c.line.isClear() {
		p.sinceNotice, p.busy = 0, false
		c.line.tell(wire.Frame{Kind: wire.Busy})
	}
	if p.age-p.idleAt >= idlePeriod {
		p.idleAt = p.age
		c.out.idle()
		if c.in.idle(); c.bundle != nil {
			c.bundle.Idle()
		}
	}
	if p.quiet+period > interval {
		p.quiet = 0
		c.line.ping()
	}
	c.pump()
	c.line.hasSpoken()
	p.keepAlive.tick(period, interval)
}
