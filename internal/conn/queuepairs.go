package conn

import (
	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

// Verbs cannot be asked how much a device takes inline, so these are tried in turn.
var (
	kernelInline   = []int{220, 96, 48, 0}
	softwareInline = []int{wire.FrameSize}
)

func (c *Conn) openQPs(at port) (err error) {
	d := at.device
	c.sq.maxSGE, c.sq.maxReadSGE, c.sq.maxPart = d.sendWidth(), d.readWidth(), at.partSize()
	cfg := rdma.QPConfig{
		SendCQ: c.member.CQ(), RecvCQ: c.member.CQ(),
		SendDepth: bulkSendDepth, RecvDepth: wire.MaxParts, SendSGE: max(c.sq.maxSGE, c.sq.maxReadSGE), RecvSGE: 1,
		Port: at.number, GIDIndex: at.gidIndex,
	}
	inlines := softwareInline
	if !d.info.Software {
		inlines, cfg.TrafficClass, cfg.ServiceLevel = kernelInline, c.env.cfg.TrafficClass, c.env.cfg.ServiceLevel
	}
	if c.bulk, err = d.newQueuePair(cfg); err != nil {
		return err
	}
	cfg.SendDepth, cfg.RecvDepth = c.sq.depth, credit.Slots
	if c.main, err = d.newInlining(cfg, inlines...); err != nil {
		_ = c.bulk.Close()
		return err
	}
	if !d.lacks(inlineData) {
		c.sq.inline = min(c.main.Capacity().Inline, inlines[0])
	}
	return nil
}

// newInlining makes a queue pair with the first of the inline sizes that the device does not refuse.
func (d *Device) newInlining(cfg rdma.QPConfig, sizes ...int) (qp queuePair, err error) {
	for _, cfg.Inline = range sizes {
		if qp, err = d.newQueuePair(cfg); err == nil {
			break
		}
	}
	return qp, err
}

func (d *Device) newQueuePair(cfg rdma.QPConfig) (queuePair, error) {
	qp, err := mem.MakingRoom(func() (*rdma.QP, error) { return d.pd.NewQP(cfg) })
	if err != nil {
		return queuePair{}, err
	}
	return queuePair{qp, driver.Beneath[driver.QP](qp)}, nil
}
