package conn

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// A device gives up after eight ack timeouts, so a long one rides out a pause of
// the fabric. But a lost packet with none behind it stalls the connection for one.
const (
	minAckTimeout = 67 * time.Millisecond
	maxAckTimeout = 268 * time.Millisecond
)

// path is a connection during its handshake. It implements handshake.Path.
type path struct {
	conn      *Conn
	transport wire.Transport
	socket    Socket
	pkeys     []uint16
	byLID     bool
	peer      wire.Offer
	shared    *soft.Offer // at the listener of an shm attempt
}

func (e *Env) openPath(t wire.Transport, s Socket, terms terms) (_ *path, err error) {
	var at port
	if t == wire.Verbs {
		at, err = e.chooseTried(s.LocalAddr())
	} else {
		at.device, err = e.device(soft.Name)
	}
	if err != nil {
		return nil, err
	}
	c, err := e.newConn(at, terms)
	if err != nil {
		return nil, err
	}
	p := &path{conn: c, transport: t, socket: s, pkeys: at.pkeys, byLID: at.byLID}
	switch {
	case at.device.info.IWARP:
		err = c.during(func() error { return c.openIWARP(at.addr) })
	case t == wire.SHM && !s.Dialer:
		p.shared, err = soft.OfferShared()
	}
	if err != nil {
		p.Discard()
		return nil, err
	}
	return p, nil
}

func (e *Env) newConn(at port, terms terms) (_ *Conn, err error) {
	c := &Conn{terms: terms, env: e, device: at.device, stopped: make(chan struct{}), done: make(chan struct{})}
	c.allocTurns = make(chan struct{}, maxAllocAsks)
	c.control.Prepare()
	if err := c.ring.open(e.reserve, at.device); err != nil {
		return nil, err
	}
	if c.sq.depth = maxSendDepth; at.device.attr.VendorID == driver.VendorSoftRoCE {
		c.sq.depth = softRoCESendDepth
	}
	everyRequest := c.sq.depth + credit.Slots + bulkSendDepth + wire.MaxParts
	c.member, err = mem.MakingRoom(func() (*engine.Member, error) { return e.poller.Join(at.device.Device, everyRequest, c) })
	if err != nil {
		c.ring.close()
		return nil, err
	}
	if err = c.openQPs(at); err == nil {
		c.built.Store(true)
		if err = e.add(c); err != nil {
			_, _ = c.main.Close(), c.bulk.Close()
		}
	}
	if err != nil {
		c.member.Leave()
		c.ring.close()
		return nil, err
	}
	return c, nil
}

// during runs a step of the handshake, unless the connection is being torn
// down. The teardown in turn waits for the step.
func (c *Conn) during(step func() error) error {
	c.setup.Lock()
	defer c.setup.Unlock()
	c.mu.Lock()
	gone, why := c.state >= ending, c.refusal
	c.mu.Unlock()
	if gone {
		return why
	}
	return step()
}

func endpointToWire(e rdma.Endpoint) wire.Endpoint {
	return wire.Endpoint{QPN: e.QPN, PSN: e.PSN, GID: e.GID, LID: e.LID, MTU: uint16(e.MTU), MaxReads: uint8(min(e.MaxReadsServed, math.MaxUint8))}
}

func (p *path) Offer() wire.Offer {
	c := p.conn
	main := c.main.Endpoint()
	o := wire.Offer{Main: endpointToWire(main), Bulk: endpointToWire(c.bulk.Endpoint()), PKeys: p.pkeys, NeedsGRH: main.NeedsGRH}
	if p.transport != wire.Verbs {
		o.Main.GID, o.Bulk.GID = [16]byte{}, [16]byte{} // the link is the address
	}
	if !p.byLID { // a LID tells the peer of InfiniBand, and irdma reports one on Ethernet
		o.Main.LID, o.Bulk.LID = 0, 0
	}
	if p.shared != nil {
		o.Ticket = p.shared.Ticket()
	}
	if c.iwarp != nil {
		c.iwarp.offer(&o)
	}
	return o
}

func (p *path) Connect(peer wire.Offer) error {
	c := p.conn
	p.peer = peer
	switch {
	case p.transport != wire.Verbs:
		return nil // there is no link yet
	case (c.iwarp != nil) != (peer.ProofAddr != 0):
		return errors.New("only one side's device is iWARP; choose devices of one kind with Config.Device")
	case p.byLID != (peer.Main.LID != 0):
		return errors.New("the link layers differ: one side's port is InfiniBand and the other's is Ethernet (RoCE); " +
			"choose ports of one kind with Config.Device or VERBENA_DEVICE")
	}
	return c.during(func() (err error) {
		if c.iwarp == nil {
			err = p.connectQPs()
		} else {
			err = errors.Join(c.main.Init(rdma.InitAttr{}), c.bulk.Init(rdma.InitAttr{}))
		}
		if errors.Is(err, syscall.ETIMEDOUT) { // on RoCE, nobody answered for the peer's address
			return handshake.Dead(err)
		}
		if err != nil {
			return err
		}
		c.mu.Lock()
		defer c.mu.Unlock()
		c.postSlots()
		c.expectProbe()
		return c.refusal
	})
}

func (p *path) connectQPs() error {
	key, err := p.partition()
	if err != nil {
		return err
	}
	if err := p.connectQP(p.conn.main, p.peer.Main, key); err != nil {
		return err
	}
	return p.connectQP(p.conn.bulk, p.peer.Bulk, key)
}

// connectQP is QP.Connect with the connection's own partition and ack timeout.
func (p *path) connectQP(qp queuePair, peer wire.Endpoint, key uint16) error {
	c := p.conn
	if err := qp.Init(rdma.InitAttr{PKey: key}); err != nil {
		return err
	}
	err := qp.ReadyToReceive(rdma.RTRAttr{
		Path: qp.PathTo(rdma.Endpoint{GID: peer.GID, LID: peer.LID, NeedsGRH: p.peer.NeedsGRH}),
		MTU:  min(int(peer.MTU), qp.Endpoint().MTU), DestQPN: peer.QPN, RecvPSN: peer.PSN,
	})
	if err != nil {
		return err
	}
	return qp.ReadyToSend(rdma.RTSAttr{
		MaxReadsIssued: min(c.device.attr.MaxReadsIssued, max(int(peer.MaxReads), 1)),
		Timeout:        min(max(c.pace/16, minAckTimeout), maxAckTimeout),
	})
}

func (p *path) Prove(ctx context.Context) error {
	if p.transport == wire.Verbs {
		return p.conn.probe(ctx, p.peer)
	}
	link, err := p.openLink(ctx)
	if err != nil {
		return err
	}
	c, attached := p.conn, false
	err = c.during(func() error {
		c.mu.Lock()
		c.link, attached = link, true
		_, isTCP := p.socket.Conn.(*net.TCPConn)
		c.streamed = p.transport == wire.TCP && (!p.socket.Exclusive || !isTCP)
		c.mu.Unlock()

		p.peer.Main.GID, p.peer.Bulk.GID = link.GID(), link.GID()
		if err := p.connectQPs(); err != nil {
			return fmt.Errorf("the peer's offer is unusable: %w", err)
		}
		c.mu.Lock()
		c.postSlots()
		err := c.refusal
		c.mu.Unlock()
		link.Start()
		return err
	})
	if !attached {
		_ = link.Close()
	}
	return err
}

func (p *path) openLink(ctx context.Context) (*soft.Link, error) {
	switch {
	case p.transport == wire.TCP:
		return soft.Attach(p.socket.Conn, p.socket.Exclusive)
	case p.shared == nil:
		return soft.JoinShared(ctx, p.peer.Ticket)
	}
	defer p.shared.Close()
	return p.shared.Accept(ctx)
}

func (p *path) Discard() {
	if p.shared != nil {
		_ = p.shared.Close()
	}
	_ = p.conn.Close()
}
