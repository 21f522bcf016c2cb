package rdma

import (
	"cmp"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// CQConfig describes a completion queue.
type CQConfig struct {
	// Depth is the least number of entries; 0: 256. A queue that overflows loses
	// completions, so allow one for each send and receive slot that reports to it.
	Depth   int
	Channel *Channel // nil: the queue can only be polled
}

const defaultCQDepth = 256

// CQ is a completion queue.
type CQ struct {
	cqHandle
	life    life
	dev     *Device
	drv     driver.CQ
	depth   int
	armable bool

	mu      sync.Mutex // held while it is polled or armed, which Close waits for
	scratch []driver.Completion
}

type cqHandle = driver.Handle[driver.CQ]

// NewCQ makes a completion queue.
func (d *Device) NewCQ(cfg CQConfig) (*CQ, error) {
	const op = "create CQ"
	if d.isZero() {
		return nil, zeroError(op)
	}
	cq := &CQ{dev: d, armable: cfg.Channel != nil}
	if err := d.supply(op, &cq.life, &d.life, func() error { return cq.build(cfg) }); err != nil {
		return nil, err
	}
	return cq, nil
}

func (cq *CQ) build(cfg CQConfig) (err error) {
	d := cq.dev
	if err := inRange("Depth", cfg.Depth, d.attr.MaxCQDepth); err != nil {
		return err
	}
	var channel driver.Channel
	if ch := cfg.Channel; ch != nil {
		if ch.dev != d {
			return invalid("Channel was not made by this Device")
		}
		if !cq.life.adopt(&ch.life) {
			return explain(ErrClosed, "Channel")
		}
		channel = ch.drv
	}
	if cq.drv, err = d.drv.NewCQ(cmp.Or(cfg.Depth, min(defaultCQDepth, d.attr.MaxCQDepth)), channel); err != nil {
		return explainNoMemory(err)
	}
	cq.cqHandle, cq.depth = driver.NewHandle(cq.drv), cq.drv.Depth()
	d.subjects.Store(cq.drv, cq)
	cq.life.destroy = func() error {
		d.subjects.Delete(cq.drv)
		return d.fail("destroy CQ", cq.drv.Close())
	}
	return nil
}

func (cq *CQ) isZero() bool { return cq == nil || cq.dev == nil }

// Depth returns the number of entries that the device granted.
func (cq *CQ) Depth() int {
	if cq.isZero() {
		return 0
	}
	return cq.depth
}

// Poll moves waiting completions to into, and returns their number without
// blocking. A request that failed is a completion, not an error of Poll's.
func (cq *CQ) Poll(into []Completion) (int, error) {
	const op = "poll CQ"
	if cq.isZero() {
		return 0, zeroError(op)
	}
	cq.mu.Lock()
	if cq.life.closed() {
		cq.mu.Unlock()
		return 0, cq.dev.fail(op, ErrClosed)
	}
	want := min(len(into), cq.depth)
	if want > len(cq.scratch) {
		cq.scratch = make([]driver.Completion, want)
	}
	n, err := cq.drv.Poll(cq.scratch[:want])
	for i := range n {
		copyCompletion(&into[i], &cq.scratch[i])
	}
	cq.mu.Unlock()
	if err != nil {
		return n, cq.dev.fail(op, err)
	}
	return n, nil
}

// Arm asks for one event on the queue's channel, for the next completion that
// arrives. Those already waiting raise none, and a card ignores Arm until its
// last event has been taken. So the order is: take events, arm, poll, sleep.
func (cq *CQ) Arm() error { return cq.arm(false) }

// ArmSolicited is like Arm, but only a failure, or a message that was sent with
// [Solicited], raises the event. On siw, which cannot tell, any completion does.
func (cq *CQ) ArmSolicited() error { return cq.arm(true) }

func (cq *CQ) arm(solicitedOnly bool) error {
	const op = "arm CQ"
	if cq.isZero() {
		return zeroError(op)
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	switch {
	case cq.life.closed():
		return cq.dev.fail(op, ErrClosed)
	case !cq.armable:
		return cq.dev.fail(op, invalid("it was made without a Channel"))
	}
	return cq.dev.fail(op, cq.drv.Arm(solicitedOnly))
}

// Close releases the queue once the queue pairs that report to it are closed.
func (cq *CQ) Close() error {
	if cq.isZero() {
		return nil
	}
	cq.mu.Lock()
	defer cq.mu.Unlock()
	return cq.life.close()
}
