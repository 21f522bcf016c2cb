package verbs

import (
	"errors"
	"math"
	"sync"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/internal/workq"
	"github.com/verbena-rdma/verbena/rdma"
)

// A device gives up after eight ack timeouts, so a long one rides out a pause of
// the fabric. But a lost packet with none behind it stalls the connection for one.
const (
	minAckTimeout = 67 * time.Millisecond
	maxAckTimeout = 268 * time.Millisecond
)

// Path is a rail during its handshake. It implements handshake.Path.
type Path struct {
	end    *end
	dialer bool
	pace   time.Duration
	ours   wire.Offer
	peer   wire.Offer

	// These are set if a Pairing opened it.
	pairing *Pairing
	pair    *candidate
}

// open begins a rail on the port. The dialler decides whether there is a twin, so the listener builds its end in Connect.
func (p port) open(mu *sync.Mutex, dialer bool, pace time.Duration) (*Path, error) {
	d := p.device
	r := &end{mu: mu, at: p, caps: rail.Caps{
		Mutex: mu, Device: d.info.Name, MaxFrame: maxFrame, Eager: eager, OneSided: !d.info.Software, Seen: listed, Domain: d.domain,
	}}
	r.closing.done = make(chan struct{})
	r.closing.parted.Reset()
	if err := d.cards.add(r); err != nil {
		return nil, err
	}
	path := &Path{end: r, dialer: dialer, pace: pace}
	if dialer {
		if err := path.during(func() error { return path.build(d.hasWindows(false)) }); err != nil {
			r.Close()
			return nil, err
		}
	}
	return path, nil
}

// during runs a step of the handshake, unless the rail has stopped. Close in turn waits for the step.
func (p *Path) during(step func() error) error {
	r := p.end
	r.closing.setup.Lock()
	defer r.closing.setup.Unlock()
	r.mu.Lock()
	err := r.err
	r.mu.Unlock()
	if err != nil {
		return err
	}
	return step()
}

func (p *Path) build(withTwin bool) (err error) {
	r, o := p.end, &p.ours
	if err := r.build(withTwin); err != nil {
		return err
	}
	for i, e := range [pairCount]*wire.Endpoint{bulk: &o.Bulk, list: &o.List, twin: &o.Twin, in: &o.In, out: &o.Out} {
		own := r.pairs[i].qp.Endpoint()
		*e = wire.Endpoint{QPN: own.QPN, PSN: own.PSN, GID: own.GID, MTU: uint16(own.MTU), MaxReads: uint8(min(own.MaxReadsServed, math.MaxUint8))}
		if o.NeedsGRH = own.NeedsGRH; r.at.byLID { // a LID tells the peer of InfiniBand, and irdma reports one on Ethernet
			e.LID = own.LID
		}
	}
	o.PKeys, o.IWARP, o.ProofAddr, o.ProofKey = r.at.pkeys, r.at.device.info.IWARP, r.proof.Addr(), r.proof.RemoteKey()
	if o.IWARP && !p.dialer {
		err = r.closing.cm.listen(r.at.addr, o)
	}
	return err
}

// Offer implements handshake.Path.
func (p *Path) Offer() wire.Offer { return p.ours }

// Connect implements handshake.Path.
func (p *Path) Connect(peer wire.Offer) error {
	r, withTwin := p.end, peer.Twin != wire.Endpoint{}
	switch p.peer = peer; {
	case r.at.device.info.IWARP != peer.IWARP:
		return errors.New("only one side's device is iWARP; choose devices of one kind with Config.Device")
	case r.at.byLID != (peer.Bulk.LID != 0):
		return errors.New("the link layers differ: one side's port is InfiniBand and the other's is Ethernet (RoCE); " +
			"choose ports of one kind with Config.Device or VERBENA_DEVICE")
	case p.dialer && withTwin != (r.side != nil):
		return errors.New("the peer's offer has other queue pairs than this side's")
	}
	return p.during(func() error {
		if !p.dialer {
			if err := p.build(withTwin); err != nil {
				return err
			}
		}
		if err := p.connectPairs(); errors.Is(err, syscall.ETIMEDOUT) { // on RoCE, nobody answered for the peer's address
			return handshake.Dead(err)
		} else if err != nil {
			return err
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		if r.side != nil {
			sink := r.outbox.cells.SGE(sinkWord, workq.WordSize)
			if r.sink != nil {
				sink.Key = r.sink.LocalKey()
			}
			// On iWARP a write completes once TCP has it. Elsewhere, what follows it on another pair could be seen first.
			r.pairs[out].Proof = &driver.SendRequest{Op: driver.OpRead, SGEs: []driver.SGE{sink}, RemoteAddr: peer.ProofAddr, RemoteKey: peer.ProofKey}
		}
		r.expectProbes()
		r.openSlots()
		return r.err
	})
}

func (p *Path) connectPairs() error {
	r, d := p.end, p.end.at.device
	key, err := r.at.partition(p.peer.PKeys)
	if err != nil {
		return err
	}
	for i, peer := range [pairCount]wire.Endpoint{bulk: p.peer.Bulk, list: p.peer.List, twin: p.peer.Twin, in: p.peer.Out, out: p.peer.In} {
		qp, attr := r.pairs[i].qp, rdma.InitAttr{PKey: key}
		if qp == nil {
			continue
		}
		if (i == bulk || i == list || i == out) && !d.info.IWARP {
			attr.Access = rdma.LocalWrite // they answer no op
		}
		if err := qp.Init(attr); err != nil {
			return err
		}
		if d.info.IWARP { // Prove has the connection manager do the rest
			continue
		}
		err := qp.ReadyToReceive(rdma.RTRAttr{
			Path: qp.PathTo(rdma.Endpoint{GID: peer.GID, LID: peer.LID, NeedsGRH: p.peer.NeedsGRH}),
			MTU:  min(int(peer.MTU), qp.Endpoint().MTU), DestQPN: peer.QPN, RecvPSN: peer.PSN,
		})
		if err == nil {
			err = qp.ReadyToSend(rdma.RTSAttr{
				MaxReadsIssued: min(d.attr.MaxReadsIssued, max(int(peer.MaxReads), 1)),
				Timeout:        min(max(p.pace/16, minAckTimeout), maxAckTimeout),
			})
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Rail returns the rail, once Prove has succeeded.
func (p *Path) Rail() rail.Rail { return p.end }

// Discard implements handshake.Path.
func (p *Path) Discard() { p.end.Close() }
