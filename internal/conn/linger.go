package conn

import (
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A sender cannot tell a slow link from a stopped peer, since buffers hide both. So a
// receiver says when a message is slow to come, which a stopped one cannot.
const (
	receivingPace = 25 * time.Millisecond
	// A Close that lingers gives up after this long with no sign of progress.
	standstill = 200 * time.Millisecond
	// On a link that has shown itself slow, the signs may be held up too.
	slowStandstill = 3 * time.Second
)

// watchArrival follows each piece of the rail's news.
func (p *pulse) watchArrival() {
	if _, midway := p.c.line.rail.Heard(); !midway && !p.c.in.awaitsBytes() {
		p.awaitedSince = 0
		return
	}
	if p.awaitedSince == 0 {
		p.awaitedSince = engine.Uptime()
	}
	p.c.catchUpIn(receivingPace)
}

func (p *pulse) noteSlowArrival() {
	if p.awaitedSince != 0 && engine.Uptime()-p.awaitedSince >= receivingPace {
		if p.awaitedSince = 0; p.c.line.isClear() {
			p.c.line.tell(wire.Frame{Kind: wire.Receiving})
		}
	}
	p.watchArrival()
}

// CloseWhileMoving is Close that waits only while bytes are on their way to the
// peer. Otherwise it returns nil, and Env.Close waits for the rest. With vouch, that
// also reports it if they may not have arrived.
func (c *Conn) CloseWhileMoving(vouch bool) error {
	c.life.beginClose()
	c.group.Attend()
	check := time.NewTicker(standstill)
	defer check.Stop()
	bytes, notices := c.progress()
	for still, patience := time.Duration(0), standstill; still < patience || !c.life.leave(vouch); {
		select {
		case <-c.Done():
			return c.Close()
		case <-check.C:
		}
		switch b, n := c.progress(); {
		case n != notices:
			bytes, notices, still, patience = b, n, 0, slowStandstill
		case b != bytes:
			bytes, still = b, 0
		default:
			still += standstill
		}
	}
	return nil
}

func (c *Conn) progress() (bytes, notices uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.counters.BytesSent + c.counters.BytesWritten + c.counters.BytesCopied, c.pulse.noticesHeard
}

// leave reports false if the connection has ended meanwhile.
func (l *life) leave(vouch bool) bool {
	l.c.mu.Lock()
	defer l.c.mu.Unlock()
	l.unattended = l.unattended || vouch
	return l.state < ended
}
