package pollers

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/rdma"
)

// receiveBit marks the ID of a receive.
const receiveBit = 1 << 31

// minReceive is what a shorter receive is padded to. mlx5 copies a message of up
// to this size during the poll, and does not stop at the receive's last SGE.
const minReceive = 64

// core admits and posts the requests of a Queue, an SRQ or a DCT.
type core struct {
	kind    string
	poller  *Poller
	parent  *core // the SRQ that a queue receives from
	closing bool  // takes no more children; guarded by the poller's lock
	member  *engine.Member
	domain  *domain

	qp       *rdma.QP // of a Queue
	postRecv func([]rdma.RecvRequest) (int, error)
	destroy  func() error

	service        rdma.QPType
	iwarp, atomics bool
	maxMessage     int
	maxReadSGE     int
	maxPostedReads int  // a read waits while this many requests are posted
	maxRecvSGE     int  // with the header and the padding
	mustPad        bool // a short receive is unsafe without padding

	stopped   chan struct{} // closed when refusal is first set
	closeOnce sync.Once

	mu              sync.Mutex
	refusal         error // what new requests get
	closed          bool
	sends, receives lane
	exposures       map[*Exposure]struct{}
	overflows       map[uint32]bool // queue pairs whose later messages would follow a gap
	watchdog        watchdog
	sges            []rdma.SGE
	oneRecv         [1]rdma.RecvRequest
}

// describe notes the device's limits.
func (c *core) describe(d *rdma.Device) error {
	attr := d.Attr()
	c.stopped = make(chan struct{})
	c.iwarp, c.atomics, c.maxReadSGE, c.maxMessage = d.Info().IWARP, attr.Atomics, max(attr.MaxReadSGE, 1), math.MaxInt32
	c.mustPad = attr.VendorID == driver.VendorMellanox || d.Info().Software
	c.maxPostedReads = cmp.Or(driver.ProviderOf(attr.VendorID).MaxPostedReads, math.MaxInt)
	if c.iwarp {
		c.maxReadSGE = 1
	}
	for n := 1; n <= attr.Ports; n++ {
		port, err := d.Port(n)
		if err != nil {
			return err
		}
		if port.MaxMessageSize > 0 {
			c.maxMessage = int(min(uint32(c.maxMessage), port.MaxMessageSize))
		}
	}
	return nil
}

// planReceives returns how many SGEs to ask the device for: the caller's, one for
// UD's routing header, and one for padding.
func (c *core) planReceives(wanted, limit int) int {
	sges, header := cmp.Or(wanted, min(defaultSGE, limit)), 0
	if sges <= 0 || sges > limit {
		return sges // for package rdma to refuse
	}
	if c.service == rdma.UD {
		header = 1
	}
	c.receives.width, c.maxRecvSGE = min(sges, limit-header), min(header+sges+1, limit)
	return c.maxRecvSGE
}

// refusalOr returns the error that a new request would get, or else err.
func (c *core) refusalOr(err error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return cmp.Or(c.refusal, err)
}

// submit waits for a slot and posts r, which is then no longer the caller's.
func (c *core) submit(ctx context.Context, l *lane, r *request) *Future {
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.wake(l)
	if err := c.admit(ctx, l); err != nil {
		return r.refuse(err)
	}
	f := c.member.NewFuture(&c.mu, r)
	r.future, r.result.Bytes = f, r.size
	c.watch()
	if l == &c.sends {
		l.partial = r
		c.pump()
	} else if r.err = c.postReceive(r); r.err != nil {
		r.finish()
	}
	return (*Future)(f)
}

// admit gives up the lock until the lane has room and no older call waits for it.
func (c *core) admit(ctx context.Context, l *lane) (err error) {
	if c.refusal != nil || l.hasRoom() && l.waiting.Len() == 0 {
		return c.refusal
	}
	s := new(engine.Signal)
	place := l.waiting.PushBack(s)
	for err == nil && c.refusal == nil && (!l.hasRoom() || l.waiting.Front() != place) {
		s.Reset()
		c.mu.Unlock()
		err = c.member.Wait(ctx, s)
		c.mu.Lock()
	}
	l.waiting.Remove(place)
	return cmp.Or(err, c.refusal)
}

// advance follows any change in the free slots or the refusal.
func (c *core) advance() {
	c.pump()
	c.wake(&c.sends)
	c.wake(&c.receives)
}

// wake tells the oldest waiting call if it has an answer. That one tells the next.
func (c *core) wake(l *lane) {
	if oldest := l.waiting.Front(); oldest != nil && (l.hasRoom() || c.refusal != nil) {
		s, _ := oldest.Value.(*engine.Signal)
		c.member.Fire(s)
	}
}

// pump posts as many pieces of the partial request as there are slots for.
func (c *core) pump() {
	l := &c.sends
	r := l.partial
	if r == nil {
		return
	}
	for more := true; more; more = r.next < len(r.segments) {
		if r.err = cmp.Or(r.err, c.refusal); r.err != nil {
			break
		}
		if len(l.free) == 0 || r.work.Op == rdma.OpRead && len(l.slots)-len(l.free) >= c.maxPostedReads {
			return
		}
		r.err = c.postPiece(r)
	}
	l.partial = nil
	if r.posted == 0 {
		r.finish()
	}
}

func (c *core) postPiece(r *request) error {
	l, width := &c.sends, c.sends.width
	c.sges = c.sges[:0]
	switch {
	case r.isAtomic():
		word, err := l.cellSGE(c.domain, 0, atomicSize)
		if err != nil {
			return err
		}
		c.sges = append(c.sges, word)
	case r.work.Op == rdma.OpRead && c.iwarp && r.size == 0:
		return nil // iWARP has no read without a destination
	case r.work.Op == rdma.OpRead:
		width = min(width, c.maxReadSGE)
	}
	var bytes int
	c.sges, bytes = r.take(c.sges, width, c.maxMessage)
	work := [1]rdma.SendRequest{r.work}
	work[0].ID, work[0].SGEs = c.member.ID(l.nextSlot()), c.sges
	if _, err := c.qp.PostSend(work[:]); err != nil {
		return err
	}
	l.occupy(r)
	r.work.RemoteAddr += uint64(bytes)
	r.work.Flags &^= rdma.Fence
	return nil
}

func (c *core) postReceive(r *request) error {
	l := &c.receives
	c.sges = c.sges[:0]
	total := r.size
	if c.service == rdma.UD {
		header, err := l.cellSGE(c.domain, 0, rdma.GRHSize)
		if err != nil {
			return err
		}
		c.sges, total = append(c.sges, header), total+rdma.GRHSize
	}
	c.sges, _ = r.take(c.sges, l.width, c.maxMessage)
	if err := c.pad(total); err != nil {
		return err
	}
	c.oneRecv[0] = rdma.RecvRequest{ID: c.member.ID(l.nextSlot() | receiveBit), SGEs: c.sges}
	if _, err := c.postRecv(c.oneRecv[:]); err != nil {
		return err
	}
	l.occupy(r)
	return nil
}

// pad brings a receive of total bytes up to minReceive. It also serves siw, which
// takes no receive without memory.
func (c *core) pad(total int) error {
	switch {
	case total >= minReceive:
	case len(c.sges) < c.maxRecvSGE:
		padding, err := c.receives.cellSGE(c.domain, total, minReceive)
		c.sges = append(c.sges, padding)
		return err
	case c.mustPad:
		return fmt.Errorf("pollers: a receive of under %d bytes needs one of the device's %d SGEs for padding; use fewer regions: %w",
			minReceive, c.maxRecvSGE, syscall.EINVAL)
	}
	return nil
}
