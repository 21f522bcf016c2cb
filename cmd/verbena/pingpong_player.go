package main

import (
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/rdma"
)

// accessKey is ibv_ud_pingpong's Q_Key. It serves as the DC key too.
const accessKey = 0x11111111

// player is one end of a pingpong. It uses bare verbs, as the C programs do, so
// that its figures are the fabric's.
type player struct {
	pingpongOptions
	dev     *rdma.Device
	pd      *rdma.PD
	channel *rdma.Channel // nil: poll without sleeping
	cq      *rdma.CQ
	qp      *rdma.QP
	target  *rdma.DCT // for DC
	ah      *rdma.AH  // for UD and DC
	region  *rdma.MR
	local   address

	in, out  []byte
	header   int // the bytes that the device puts before a message
	send     [1]rdma.SendRequest
	recv     []rdma.RecvRequest // a queue's worth
	postRecv func([]rdma.RecvRequest) (int, error)

	batch          [2]rdma.Completion
	sent, received int // completions so far
	offered        int // receives posted so far
	armed          bool
	rounds         atomic.Int64 // finished so far
}

// open does all that can fail without a peer.
func (p *player) open() (err error) {
	if p.dev, err = rdma.Open(p.device); err != nil {
		return err
	}
	switch {
	case p.dev.Info().IWARP:
		return fmt.Errorf("%v is an iWARP device, which connects only through rdma_cm; test it with 'verbena doctor' or rping", p.dev)
	case p.depth > p.dev.Attr().MaxQPDepth:
		return fmt.Errorf("-r is %d, and a queue of %v holds at most %d", p.depth, p.dev, p.dev.Attr().MaxQPDepth)
	}
	if p.pd, err = p.dev.NewPD(); err != nil {
		return err
	}
	// soft0 is goroutines, from which a spinner would take the processor.
	if p.events || p.dev.Info().Software {
		if p.channel, err = p.dev.NewChannel(); err != nil {
			return err
		}
	}
	if p.cq, err = p.dev.NewCQ(rdma.CQConfig{Depth: p.depth + 1, Channel: p.channel}); err != nil {
		return err
	}
	if err := p.openQueues(); err != nil {
		return err
	}
	if err := p.register(); err != nil {
		return err
	}
	return p.replenish()
}

// replenish fills the receive queue.
func (p *player) replenish() error {
	n, err := p.postRecv(p.recv[p.offered-p.received:])
	p.offered += n
	return err
}

func (p *player) openQueues() (err error) {
	p.qp, err = p.pd.NewQP(rdma.QPConfig{
		Type: p.service, SendCQ: p.cq, SendDepth: 1, RecvDepth: p.depth,
		Port: p.port, GIDIndex: p.gidIndex, MTU: p.mtu, ServiceLevel: uint8(p.level), QKey: accessKey,
	})
	if err != nil {
		return err
	}
	p.local, p.postRecv = address(p.qp.Endpoint()), p.qp.PostRecv
	switch {
	case p.service == rdma.UD && p.size > p.local.MTU:
		return fmt.Errorf("a UD message of %d bytes is over the MTU of %d; lower -s, or use rc", p.size, p.local.MTU)
	case p.service == rdma.UD:
		p.header = rdma.GRHSize
	case p.service == rdma.DC:
		p.target, err = p.pd.NewDCT(rdma.DCTConfig{
			CQ: p.cq, Port: p.port, GIDIndex: p.gidIndex, Key: accessKey, ServiceLevel: uint8(p.level), SRQ: rdma.SRQConfig{Depth: p.depth},
		})
		if err != nil {
			return err
		}
		p.local, p.postRecv = address(p.target.Endpoint()), p.target.SRQ().PostRecv
	}
	if p.gidIndex == nil && p.routesByLID() && !p.local.NeedsGRH {
		p.local.GID = rdma.GID{} // a C peer without -g cannot answer a GID
	}
	return p.qp.Init(rdma.InitAttr{})
}

// register makes the buffers and the two requests that are posted again and again.
func (p *player) register() (err error) {
	inAt, outAt := rdma.GRHSize, rdma.GRHSize // the server echoes in place
	if p.host != "" {
		outAt += p.size
	}
	buf := make([]byte, outAt+p.size)
	p.in, p.out = buf[inAt:][:p.size], buf[outAt:]
	fill(p.out, 0)
	if p.region, err = p.pd.Register(buf, rdma.LocalWrite); err != nil {
		return err
	}
	in, inErr := p.region.SGE(inAt-p.header, p.header+p.size)
	out, outErr := p.region.SGE(outAt, p.size)
	p.recv = slices.Repeat([]rdma.RecvRequest{{SGEs: []rdma.SGE{in}}}, p.depth)
	p.send[0] = rdma.SendRequest{Op: rdma.OpSend, SGEs: []rdma.SGE{out}, Flags: rdma.Signaled}
	if p.size <= p.qp.Capacity().Inline {
		p.send[0].Flags |= rdma.Inline
	}
	return errors.Join(inErr, outErr)
}

func (p *player) routesByLID() bool {
	port, err := p.dev.Port(p.port)
	return err == nil && port.LinkLayer == rdma.LinkInfiniBand
}

func (p *player) connect(peer address) (err error) {
	if peer.GID == (rdma.GID{}) && !p.routesByLID() {
		return errors.New("the peer sent no GID, which this port needs; give the peer -g, with an index from 'verbena devices -v'")
	}
	peer.NeedsGRH = peer.GID != rdma.GID{} // as the C programs take it
	if err := p.qp.Connect(rdma.Endpoint(peer)); err != nil || p.service == rdma.RC || p.service == rdma.UC {
		return err
	}
	if p.ah, err = p.pd.NewAH(p.qp.PathTo(rdma.Endpoint(peer))); err != nil {
		return err
	}
	p.send[0].To = &rdma.Destination{AH: p.ah, QPN: peer.QPN, QKey: accessKey, DCKey: accessKey}
	return nil
}

// close undoes as much as was done. The region goes after the queues that use it.
func (p *player) close() error {
	return errors.Join(p.ah.Close(), p.target.Close(), p.qp.Close(), p.cq.Close(), p.channel.Close(), p.region.Close(), p.pd.Close(), p.dev.Close())
}
