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
	c.sq.maxSGE = min(maxSGE, d.attr.MaxSGE)
	c.sq.maxReadSGE = min(c.sq.maxSGE, max(d.attr.MaxReadSGE, 1))
	// A queue of reads that is counted in bytes holds the whole send queue only if each has one SGE.
	if d.info.IWARP || driver.ProviderOf(d.attr.VendorID).MaxPostedReads > 0 {
		c.sq.maxReadSGE = 1
	}
	cfg := rdma.QPConfig{
		SendCQ: c.member.CQ(), RecvCQ: c.member.CQ(),
		SendDepth: bulkSendDepth, RecvDepth: wire.MaxParts, SendSGE: c.sq.maxSGE, RecvSGE: 1,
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
	for _, cfg.Inline = range inlines {
		if c.main, err = d.newQueuePair(cfg); err == nil {
			c.sq.inline = min(cfg.Inline, c.main.Capacity().Inline)
			return nil
		}
	}
	_ = c.bulk.Close()
	return err
}

func (d *Device) newQueuePair(cfg rdma.QPConfig) (queuePair, error) {
	qp, err := mem.MakingRoom(func() (*rdma.QP, error) { return d.pd.NewQP(cfg) })
	if err != nil {
		return queuePair{}, err
	}
	return queuePair{qp, driver.Beneath[driver.QP](qp)}, nil
}
