package rdma

import (
	"cmp"
	"sync"

	"github.com/verbena-rdma/verbena/internal/dmabuf"
	"github.com/verbena-rdma/verbena/internal/driver"
)

// recvQueue is the receive side of a QP or an SRQ.
type recvQueue struct {
	mu      sync.Mutex
	refusal error // why nothing may be posted now
	post    func([]driver.RecvRequest) (int, error)
	maxSGE  int

	takesDMABuf bool

	reqs []driver.RecvRequest
	sges []driver.SGE
}

func (q *recvQueue) refuse(why error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.refusal = why
}

const opPostRecv = "post receive"

func (q *recvQueue) postAll(d *Device, reqs []RecvRequest) (posted int, err error) {
	if len(reqs) == 0 {
		return 0, nil
	}
	q.mu.Lock()
	err = q.refusal
	for err == nil && posted < len(reqs) {
		var n int
		n, err = q.postChain(reqs[posted:min(len(reqs), posted+maxChain)])
		posted += n
	}
	q.mu.Unlock()
	if err != nil {
		return posted, d.fail(opPostRecv, explainPost(err, posted, len(reqs)))
	}
	return posted, nil
}

func (q *recvQueue) postChain(reqs []RecvRequest) (int, error) {
	q.reqs, q.sges = q.reqs[:0], q.sges[:0]
	wary := !q.takesDMABuf && dmabuf.Any()
	for i := range reqs {
		r := &reqs[i]
		if len(r.SGEs) > q.maxSGE || wary && namesDMABuf(r.SGEs) {
			break
		}
		first := len(q.sges)
		q.sges = appendSGEs(q.sges, r.SGEs)
		q.reqs = append(q.reqs, driver.RecvRequest{ID: r.ID, SGEs: q.sges[first:]})
	}
	switch {
	case len(q.reqs) > 0:
		return q.post(q.reqs)
	case len(reqs[0].SGEs) > q.maxSGE:
		return 0, invalid("%d SGEs is more than the queue's limit of %d", len(reqs[0].SGEs), q.maxSGE)
	}
	return 0, invalid("a receive into a dma-buf needs RecvDMABuf in the queue's config, since mlx5 otherwise copies small messages with the processor")
}

// PostRecv posts receives, under the same rules as [QP.PostSend]. Each one
// always has a completion.
//
// mlx5's provider copies a message of up to 64 bytes out of its completion, and
// can overrun a shorter receive on an SRQ, or where RecvSGE is over 1. Such queue
// pairs are made with that shortcut off.
func (qp *QP) PostRecv(reqs []RecvRequest) (posted int, err error) {
	if qp.isZero() {
		return 0, zeroError(opPostRecv)
	}
	return qp.recv.postAll(qp.pd.dev, reqs)
}

// SRQConfig describes a shared receive queue.
type SRQConfig struct {
	Depth   int // 0: 256
	RecvSGE int // for each receive; 0: 1

	RecvDMABuf bool // as in QPConfig
}

const defaultSRQDepth = 256

// SRQ is a shared receive queue, from which many queue pairs take receives.
// A completion goes to the RecvCQ of the queue pair that took the receive.
type SRQ struct {
	life  life
	pd    *PD
	drv   driver.SRQ
	depth int
	recv  recvQueue
}

// NewSRQ makes a shared receive queue.
func (pd *PD) NewSRQ(cfg SRQConfig) (*SRQ, error) {
	const op = "create SRQ"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	s := &SRQ{pd: pd}
	if err := pd.dev.create(op, &s.life, &pd.life, func() error { return s.build(cfg) }); err != nil {
		return nil, err
	}
	s.life.dependOn(&pd.life)
	return s, nil
}

func (s *SRQ) build(cfg SRQConfig) (err error) {
	d := s.pd.dev
	if d.attr.MaxSRQ == 0 {
		return unsupported("the device has no shared receive queues")
	}
	if err := cmp.Or(inRange("Depth", cfg.Depth, d.attr.MaxSRQDepth), inRange("RecvSGE", cfg.RecvSGE, d.attr.MaxSRQSGE)); err != nil {
		return err
	}
	s.depth, s.recv.maxSGE = cmp.Or(cfg.Depth, min(defaultSRQDepth, d.attr.MaxSRQDepth)), cmp.Or(cfg.RecvSGE, 1)
	if s.drv, err = s.pd.drv.NewSRQ(s.depth, s.recv.maxSGE); err != nil {
		return explainNoMemory(err)
	}
	s.recv.post, s.recv.takesDMABuf = s.drv.PostRecv, cfg.RecvDMABuf
	d.subjects.Store(s.drv, s)
	s.life.destroy = func() error {
		d.subjects.Delete(s.drv)
		return d.fail("destroy SRQ", s.drv.Close())
	}
	return nil
}

func (s *SRQ) isZero() bool { return s == nil || s.pd == nil }

// Depth returns how many receives the queue is sure to hold.
func (s *SRQ) Depth() int {
	if s.isZero() {
		return 0
	}
	return s.depth
}

// PostRecv posts receives, under the same rules as [QP.PostRecv]. A queue pair
// that fails does not flush them: their memory is the device's until they complete,
// or the SRQ and all its queue pairs are closed.
func (s *SRQ) PostRecv(reqs []RecvRequest) (posted int, err error) {
	if s.isZero() {
		return 0, zeroError(opPostRecv)
	}
	return s.recv.postAll(s.pd.dev, reqs)
}

// SetLimit asks for one [EventSRQLimit], when fewer than n receives are left.
func (s *SRQ) SetLimit(n int) error {
	const op = "set SRQ limit"
	if s.isZero() {
		return zeroError(op)
	}
	s.recv.mu.Lock()
	defer s.recv.mu.Unlock()
	err := cmp.Or(s.recv.refusal, inRange("the limit", n, s.depth))
	if err == nil {
		err = s.drv.SetLimit(n)
	}
	return s.pd.dev.fail(op, err)
}

// Close releases the queue once the queue pairs that use it are closed.
func (s *SRQ) Close() error {
	if s.isZero() {
		return nil
	}
	s.recv.refuse(ErrClosed)
	return s.life.close()
}
