package pollers

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdma"
)

const defaultSRQDepth = 256

// SRQ is futures on a shared receive queue.
type SRQ struct {
	core *core
	srq  *rdma.SRQ
}

// NewSRQ makes a shared receive queue for queue pairs of one service, RC or UD.
// cfg.RecvSGE defaults to 16, or the device's limit if that is less.
func (p *Poller) NewSRQ(pd *rdma.PD, service rdma.QPType, cfg rdma.SRQConfig) (*SRQ, error) {
	if err := p.check(pd); err != nil {
		return nil, err
	}
	if service != rdma.RC && service != rdma.UD {
		return nil, fmt.Errorf("pollers: an SRQ serves RC or UD queue pairs, not %v: %w", service, errors.ErrUnsupported)
	}
	s := &SRQ{core: &core{kind: "SRQ", service: service}}
	cfg = s.core.planSRQ(cfg, pd.Device().Attr())
	err := p.open(s.core, pd, 0, cfg.Depth, func(*rdma.CQ) (err error) {
		s.srq, err = pd.NewSRQ(cfg)
		s.core.postRecv, s.core.destroy = s.srq.PostRecv, s.srq.Close
		return err
	})
	if err != nil {
		return nil, err
	}
	return s, nil
}

func (c *core) planSRQ(cfg rdma.SRQConfig, attr rdma.DeviceAttr) rdma.SRQConfig {
	cfg.Depth = cmp.Or(cfg.Depth, min(defaultSRQDepth, attr.MaxSRQDepth), 1)
	cfg.RecvSGE = c.planReceives(cfg.RecvSGE, attr.MaxSRQSGE)
	return cfg
}

func (s *SRQ) inner() *core {
	if s == nil {
		return nil
	}
	return s.core
}

// NewQueue is [Poller.NewQueue] for a queue that takes its receives from s.
func (s *SRQ) NewQueue(cfg rdma.QPConfig) (*Queue, error) {
	c := s.inner()
	switch {
	case c == nil:
		return nil, errZero
	case cfg.Type != c.service:
		return nil, fmt.Errorf("pollers: this SRQ was made for %v queue pairs, and Type is %v", c.service, cfg.Type)
	}
	return c.poller.newQueue(c.domain.pd, cfg, s)
}

// Recv is [Queue.Recv] for the next message on any of the SRQ's queues, which
// [Result].QPN names. It stays posted when one of them fails or is closed.
func (s *SRQ) Recv(ctx context.Context, dst ...mr.LocalMemoryRegion) *Future {
	return s.inner().receive(ctx, dst)
}

// Close closes the SRQ and its queues, and resolves every future.
func (s *SRQ) Close() error { return s.inner().close() }

// DCT is futures on a DC target, which any number of DC queues can reach.
type DCT struct {
	core *core
	dct  *rdma.DCT
}

// NewDCT makes a target that is ready to receive. The poller supplies the CQ.
func (p *Poller) NewDCT(pd *rdma.PD, cfg rdma.DCTConfig) (*DCT, error) {
	if err := p.check(pd); err != nil {
		return nil, err
	}
	if cfg.CQ != nil {
		return nil, errors.New("pollers: the poller supplies a DCT's CQ; leave it nil")
	}
	t := &DCT{core: &core{kind: "DCT", service: rdma.DC}}
	cfg.SRQ = t.core.planSRQ(cfg.SRQ, pd.Device().Attr())
	err := p.open(t.core, pd, 0, cfg.SRQ.Depth, func(cq *rdma.CQ) (err error) {
		cfg.CQ = cq
		t.dct, err = pd.NewDCT(cfg)
		t.core.postRecv, t.core.destroy = t.dct.SRQ().PostRecv, t.dct.Close
		return err
	})
	if err != nil {
		return nil, err
	}
	return t, nil
}

func (t *DCT) inner() *core {
	if t == nil {
		return nil
	}
	return t.core
}

// Endpoint returns the target's address. Its QPN goes in an initiator's Destination.
func (t *DCT) Endpoint() rdma.Endpoint {
	if t == nil {
		return rdma.Endpoint{}
	}
	return t.dct.Endpoint()
}

// Recv is [Queue.Recv] for the next message from any initiator.
func (t *DCT) Recv(ctx context.Context, dst ...mr.LocalMemoryRegion) *Future {
	return t.inner().receive(ctx, dst)
}

// Expose opens r to initiators until the exposure or the target is closed.
func (t *DCT) Expose(r mr.LocalMemoryRegion, a mr.Access) (*Exposure, error) {
	return t.inner().expose(r, a)
}

// Close destroys the target, resolves every future, and closes its exposures.
func (t *DCT) Close() error { return t.inner().close() }
