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

// receiving is the notices of slow messages, in both directions.
type receiving struct {
	awaitedSince time.Duration // the uptime of the last notice, or of the wait's start; 0 with none
	noticesHeard uint64
}

func (c *Conn) awaitsBytes() bool { return c.filling.Len() > 0 || c.missing > 0 }

func (c *Conn) watchArrival() {
	if c.awaitedSince == 0 {
		c.awaitedSince = engine.Uptime()
	}
	c.catchUpIn(receivingPace)
}

func (c *Conn) noteSlowArrival() {
	now := engine.Uptime()
	if !c.awaitsBytes() || c.awaitedSince == 0 || now-c.awaitedSince < receivingPace || c.state >= ending {
		return
	}
	if c.awaitedSince = now; c.link != nil {
		c.beatLink()
	} else if c.control.Len() == 0 {
		c.tell(wire.Frame{Kind: wire.Receiving})
	}
}

// beatLink needs no credit, which may be behind megabytes on a slow link.
func (c *Conn) beatLink() {
	c.link.Beat()
	c.unflushed = true
}

// CloseWhileMoving is Close that waits only while bytes are on their way to the
// peer. Otherwise it returns nil, and Env.Close waits for the rest. With vouch, that
// also reports it if they may not have arrived.
func (c *Conn) CloseWhileMoving(vouch bool) error {
	c.beginClose()
	c.member.Attend()
	check := time.NewTicker(standstill)
	defer check.Stop()
	bytes, notices := c.progress()
	for still, patience := time.Duration(0), standstill; still < patience || !c.leave(vouch); {
		select {
		case <-c.done:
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
	if notices = c.noticesHeard; c.link != nil {
		notices += c.link.Beats()
	}
	return c.counters.BytesSent + c.counters.BytesWritten + c.counters.BytesCopied, notices
}

// leave reports false if the connection has ended meanwhile.
func (c *Conn) leave(vouch bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.unattended = c.unattended || vouch
	return c.state < ended
}
