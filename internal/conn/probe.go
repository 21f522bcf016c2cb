package conn

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// A card gives up on a dead path sooner; this is for one that drops only the answer.
	probeTimeout = 4 * time.Second

	// The probe on the bulk queue pair borrows staging cells that no frame has reached yet.
	probeSource = (firstStagingCell + 4) * wire.FrameSize
	probeTarget = (firstStagingCell + 8) * wire.FrameSize
)

// probing proves both queue pairs in both directions before a connection is used.
type probing struct {
	probesDue int
	probed    *engine.Future
}

func (c *Conn) expectProbe() {
	if c.state == open {
		c.probesDue, c.probed = 2, c.member.NewFuture(&c.mu, nil)
		c.postBulkRecv(idProbeRecv, c.ring.sge(probeTarget, wire.ProbeSize))
	}
}

func (c *Conn) probeArrived() {
	if c.probesDue > 0 {
		if c.probesDue--; c.probesDue == 0 {
			c.probed.Resolve(0, nil)
		}
	}
}

func (c *Conn) stopProbing() {
	if c.probesDue > 0 {
		c.probesDue = 0
		c.probed.Resolve(0, c.refusal)
	}
}

// probe has the dialler speak first, as iWARP demands, and the listener answer.
// Only the dialler keeps the time: the listener cannot know when its offer arrived.
func (c *Conn) probe(ctx context.Context, peer wire.Offer) (err error) {
	limited, start := ctx, time.Now()
	if c.dialer {
		var cancel context.CancelFunc
		limited, cancel = context.WithTimeout(ctx, probeTimeout)
		defer cancel()
	}
	if c.iwarp != nil {
		err = c.during(func() error { return c.connectIWARP(limited, peer) })
	}
	if err == nil && c.dialer {
		c.sendProbe()
	}
	if err == nil {
		err = c.awaitProbe(limited)
	}
	if err != nil {
		if errors.Is(ctx.Err(), context.Canceled) {
			return ctx.Err()
		}
		if limited.Err() != nil {
			err = fmt.Errorf("no answer within %v", time.Since(start).Round(time.Millisecond))
		}
		// Not wrapped: the connection may yet be made, and then no peer was lost.
		return handshake.Dead(fmt.Errorf("the probe from %s did not get through (%s); check the route, GID and MTU with verbena doctor",
			c.device.info.Name, err.Error()))
	}
	if !c.dialer {
		c.sendProbe()
	}
	return nil
}

// awaitProbe prods an iWARP listener that is slow to answer, in case its kernel
// overlooked bytes that came while it was still accepting the connection.
func (c *Conn) awaitProbe(ctx context.Context) error {
	const patience = 250 * time.Millisecond
	for {
		round, cancel := context.WithTimeout(ctx, patience)
		_, err := c.probed.Wait(round)
		cancel()
		if !errors.Is(err, engine.ErrInFlight) || ctx.Err() != nil {
			return err
		}
		if c.iwarp != nil && c.dialer {
			c.mu.Lock()
			c.pingDue = true
			c.pump()
			c.unlock()
		}
	}
}

func (c *Conn) sendProbe() {
	c.mu.Lock()
	defer c.unlock()
	if c.state == open {
		clear(c.ring.bytes[probeSource:][:wire.ProbeSize]) // it may hold an earlier connection's bytes
		c.sq.sges[0] = c.ring.sge(probeSource, wire.ProbeSize)
		c.postPart(nil, 1)
		c.tell(wire.Frame{Kind: wire.Probe})
		c.pump()
	}
}
