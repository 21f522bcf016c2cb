package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	// accessKey is ibv_ud_pingpong's Q_Key. It serves as the DC key too.
	accessKey = 0x11111111
	// With -c, a C server wants a zero at the start of every page.
	pageSize = 4096
)

// player is one end of a pingpong.
type player struct {
	pingpongOptions
	dev    *rdma.Device
	pd     *rdma.PD
	poller *pollers.Poller
	memory *mr.Allocator
	queue  *pollers.Queue
	local  address

	in, out  mr.LocalMemoryRegion
	send     pollers.Request
	recv     func(context.Context, ...mr.LocalMemoryRegion) *pollers.Future
	receives []*pollers.Future // round i takes entry i modulo the depth
	rounds   atomic.Int64      // finished so far
}

// open does all that can fail without a peer.
func (p *player) open(ctx context.Context) (err error) {
	if p.dev, err = rdma.Open(p.device); err != nil {
		return err
	}
	if p.dev.Info().IWARP {
		return fmt.Errorf("%v is an iWARP device, which connects only through rdma_cm; test it with 'verbena doctor' or rping", p.dev)
	}
	if p.pd, err = p.dev.NewPD(); err != nil {
		return err
	}
	mode := pollers.Busy
	if p.events {
		mode = pollers.Sleep
	}
	if p.poller, err = pollers.New(pollers.Config{Mode: mode}); err != nil {
		return err
	}
	if err := p.openQueues(); err != nil {
		return err
	}
	p.memory = mr.NewAllocator(mr.AllocatorConfig{})
	if p.in, err = p.memory.Alloc(p.size); err != nil {
		return err
	}
	p.out = p.in // the server echoes
	if p.host != "" {
		if p.out, err = p.memory.Alloc(p.size); err != nil {
			return err
		}
		fill(p.out.Bytes(), 0)
	}
	for range p.depth {
		p.receives = append(p.receives, p.recv(ctx, p.in))
	}
	select {
	case <-p.receives[0].Done(): // with no peer yet, it was refused
		_, err = p.receives[0].Wait(ctx)
	default:
	}
	return err
}

func (p *player) openQueues() (err error) {
	p.queue, err = p.poller.NewQueue(p.pd, rdma.QPConfig{
		Type: p.service, SendDepth: 1, RecvDepth: p.depth, SendSGE: 1, RecvSGE: 1,
		Port: p.port, GIDIndex: p.gidIndex, MTU: p.mtu, ServiceLevel: uint8(p.level), QKey: accessKey,
	})
	if err != nil {
		return err
	}
	qp := p.queue.QP()
	p.local, p.recv, p.send.Op = address(qp.Endpoint()), p.queue.Recv, rdma.OpSend
	if p.size <= qp.Capacity().Inline {
		p.send.Flags = rdma.Inline
	}
	switch {
	case p.service == rdma.UD && p.size > p.local.MTU:
		return fmt.Errorf("a UD message of %d bytes is over the MTU of %d; lower -s, or use rc", p.size, p.local.MTU)
	case p.service == rdma.DC:
		target, err := p.poller.NewDCT(p.pd, rdma.DCTConfig{
			Port: p.port, GIDIndex: p.gidIndex, Key: accessKey, ServiceLevel: uint8(p.level), SRQ: rdma.SRQConfig{Depth: p.depth, SGE: 1},
		})
		if err != nil {
			return err
		}
		p.local, p.recv = address(target.Endpoint()), target.Recv
	}
	if p.gidIndex == nil && p.routesByLID() {
		p.local.GID = rdma.GID{} // a C peer without -g cannot answer a GID
	}
	return qp.Init(rdma.InitAttr{})
}

func (p *player) routesByLID() bool {
	port, err := p.dev.Port(p.port)
	return err == nil && port.LinkLayer == rdma.LinkInfiniBand && !p.dev.Info().Software
}

func (p *player) connect(peer address) (err error) {
	if peer.GID == (rdma.GID{}) && !p.routesByLID() {
		return errors.New("the peer sent no GID, which this port needs; give the peer -g, with an index from 'verbena devices -v'")
	}
	qp := p.queue.QP()
	if err := qp.Connect(rdma.Endpoint(peer)); err != nil {
		return err
	}
	if p.service == rdma.UD || p.service == rdma.DC {
		p.send.To = rdma.Destination{QPN: peer.QPN, QKey: accessKey, DCKey: accessKey}
		p.send.To.AH, err = p.pd.NewAH(qp.PathTo(rdma.Endpoint(peer)))
	}
	return err
}

func (p *player) close() error {
	err := errors.Join(p.poller.Close(), p.send.To.AH.Close())
	if p.memory != nil {
		_, _ = p.in.Free(), p.out.Free() // they may be one region, or none
		err = errors.Join(err, p.memory.Close())
	}
	return errors.Join(err, p.pd.Close(), p.dev.Close())
}

func (p *player) play(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go p.watch(ctx, cancel)
	round := p.serveRound
	if p.host != "" {
		round = p.clientRound
	}
	start := time.Now()
	for i := range p.iters {
		if err := round(ctx, i); err != nil {
			if ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			return 0, fmt.Errorf("after %d of %d round trips: %w", i, p.iters, err)
		}
		p.rounds.Add(1)
	}
	return time.Since(start), nil
}

// watch ends a game that has stalled: an idle queue pair never notices a dead peer.
func (p *player) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	const looks = 4
	for seen, quiet := int64(0), 0; quiet < looks; quiet++ {
		select {
		case <-ctx.Done():
			return
		case <-time.After(p.timeout / looks):
		}
		if now := p.rounds.Load(); now != seen {
			seen, quiet = now, -1
		}
	}
	cancel(fmt.Errorf("the peer was silent for %v: it has gone, a packet was lost, or its service, -s, -m or -n differs", p.timeout))
}

func (p *player) clientRound(ctx context.Context, i int) error {
	if p.check {
		fill(p.out.Bytes(), i)
	}
	if _, err := p.queue.Post(ctx, p.send, p.out).Wait(ctx); err != nil {
		return err
	}
	if err := p.receive(ctx, i); err != nil {
		return err
	}
	if p.check && !bytes.Equal(p.in.Bytes(), p.out.Bytes()) {
		return errors.New("invalid data: the echo differs from the message")
	}
	return nil
}

func (p *player) serveRound(ctx context.Context, i int) error {
	if err := p.receive(ctx, i); err != nil {
		return err
	}
	for at := 0; p.check && at < p.size; at += pageSize {
		if p.in.Bytes()[at] != 0 {
			return fmt.Errorf("invalid data in page %d; does the client have -c too?", at/pageSize)
		}
	}
	_, err := p.queue.Post(ctx, p.send, p.out).Wait(ctx)
	return err
}

// receive takes round i's message, and posts a receive in its place.
func (p *player) receive(ctx context.Context, i int) error {
	slot := &p.receives[i%p.depth]
	got, err := (*slot).Wait(ctx)
	if err != nil {
		return err
	}
	if got.Bytes != p.size {
		return fmt.Errorf("the peer sent %d bytes, not %d; give both ends the same -s", got.Bytes, p.size)
	}
	*slot = p.recv(ctx, p.in)
	return nil
}

func fill(message []byte, round int) {
	for i := range message {
		message[i] = byte(i + round)
	}
	for at := 0; at < len(message); at += pageSize {
		message[at] = 0
	}
}
