package rdma

import (
	"context"
	"errors"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Channel is a completion channel: it lets a goroutine sleep until an armed
// [CQ] has a completion. Events need no acknowledgement.
type Channel struct {
	life    life
	dev     *Device
	drv     driver.Channel
	fd      int
	readers waiter

	mu sync.Mutex // held while an event is read, which Close waits for
}

// NewChannel makes a completion channel.
func (d *Device) NewChannel() (*Channel, error) {
	const op = "create channel"
	if d.isZero() {
		return nil, zeroError(op)
	}
	ch := &Channel{dev: d}
	ch.life.destroy = func() error { return d.fail("destroy channel", ch.drv.Close()) }
	err := d.supply(op, &ch.life, &d.life, func() (err error) {
		ch.drv, err = d.drv.NewChannel()
		return err
	})
	if err != nil {
		return nil, err
	}
	ch.fd = ch.drv.FD()
	return ch, nil
}

func (ch *Channel) isZero() bool { return ch == nil || ch.dev == nil }

// FD returns a non-blocking descriptor for the caller's own epoll set, or -1
// after Close. The channel owns it. When it is readable, call Drain and then poll
// the channel's queues, even if Drain found nothing.
func (ch *Channel) FD() int {
	if ch.isZero() || ch.life.closed() {
		return -1
	}
	return ch.fd
}

func (ch *Channel) next() (driver.CQ, error) {
	ch.mu.Lock()
	defer ch.mu.Unlock()
	if ch.life.closed() {
		return nil, ErrClosed
	}
	return ch.drv.NextEvent()
}

// Drain takes every waiting event and returns their number.
// It neither blocks nor allocates.
func (ch *Channel) Drain() (int, error) {
	const op = "drain channel"
	if ch.isZero() {
		return 0, zeroError(op)
	}
	for n := 0; ; n++ {
		switch _, err := ch.next(); {
		case err == nil:
		case errors.Is(err, syscall.EAGAIN):
			return n, nil
		default:
			return n, ch.dev.fail(op, err)
		}
	}
}

// Wait takes one event and returns its queue, which is then no longer armed.
// The queue may turn out to be empty.
func (ch *Channel) Wait(ctx context.Context) (*CQ, error) {
	const op = "wait for completion"
	if ch.isZero() {
		return nil, zeroError(op)
	}
	if !ch.life.hold() {
		return nil, ch.dev.fail(op, ErrClosed)
	}
	err := ch.readers.open(ch.fd)
	ch.life.done()
	var cq *CQ
	for err == nil && cq == nil { // nil: destroyed since its event
		err = ch.readers.until(ctx, func() error {
			drv, err := ch.next()
			cq = subject[CQ](ch.dev, drv)
			return err
		})
	}
	return cq, ch.dev.fail(op, err)
}

// Close ends calls to Wait, and releases the channel once its queues are closed.
func (ch *Channel) Close() error {
	if ch.isZero() {
		return nil
	}
	err := ch.readers.close()
	ch.mu.Lock()
	defer ch.mu.Unlock()
	return errors.Join(ch.dev.fail("destroy channel", err), ch.life.close())
}
