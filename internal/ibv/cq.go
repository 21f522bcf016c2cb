//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"math/bits"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// channel's NextEvent is called by one goroutine at a time.
type channel struct {
	dev   *device
	addr  uintptr
	frame frame
	out   array[uintptr] // the CQ of an event, and its context
	probe array[unix.PollFd]
	fed   bool // the last read gave an event
}

func (d *device) NewChannel() (driver.Channel, error) {
	addr, err := create(verbs.createChannel, d.addr)
	if err != nil {
		return nil, err
	}
	ch := &channel{dev: d, addr: addr}
	if err := errors.Join(unix.SetNonblock(ch.FD(), true), ch.out.reserve(2), ch.probe.reserve(1)); err != nil {
		return nil, errors.Join(err, ch.Close())
	}
	return ch, nil
}

func (ch *channel) FD() int { return int(at[cChannel](ch.addr).fd) }

func (ch *channel) NextEvent() (driver.CQ, error) {
	err := outcome(ch.frame.try(verbs.getCQEvent, ch.addr, ch.out.address(0), ch.out.address(1)))
	if errors.Is(err, syscall.EAGAIN) && !ch.fed && ch.dead() {
		err = syscall.EIO
	}
	if ch.fed = err == nil; err != nil {
		return nil, err
	}
	// Destroying the queue waits for the acknowledgement, so until then its address is its own.
	subject, _ := ch.dev.subjects.Load(ch.out.items[0])
	queue, _ := subject.(driver.CQ)
	ch.frame.call(verbs.ackCQEvents, ch.out.items[0], 1)
	return queue, nil
}

// dead is for Linux 5.7 to 6.3, where the channel of a removed device reads as
// empty and yet wakes every poll. Asking only when a wake-up brought nothing keeps
// the system call out of the usual sleep.
func (ch *channel) dead() bool {
	probe := &ch.probe.items[0]
	*probe = unix.PollFd{Fd: int32(ch.FD())}
	return cInt(ch.frame.call(libc.poll, ch.probe.address(0), 1, 0)) == 1 && probe.Revents&unix.POLLERR != 0
}

func (ch *channel) Close() error {
	ch.out.free()
	ch.probe.free()
	return do(verbs.destroyChannel, ch.addr)
}

type cq struct {
	padded   atomic.Bool // see TrustPadding
	dev      *device
	addr     uintptr
	poller   caller
	armFrame frame
	entries  array[cWC]
	counted  counted
}

func (d *device) NewCQ(depth int, ch driver.Channel) (driver.CQ, error) {
	var channelAddr uintptr
	if ch, ok := ch.(*channel); ok {
		channelAddr = ch.addr
	}
	// Queues take turns at the device's interrupt vectors.
	vector := (d.vectors.Add(1) - 1) % uint32(max(d.c.numCompVectors, 1))
	addr, err := create(verbs.createCQ, d.addr, uintptr(depth), 0, channelAddr, uintptr(vector))
	if err != nil {
		return nil, err
	}
	q := &cq{dev: d, addr: addr, poller: caller{stack: d.stacks.next()}}
	d.subjects.Store(addr, q)
	return q, nil
}

func (q *cq) Depth() int { return int(at[cCQ](q.addr).cqe) }

func (q *cq) Poll(into []driver.Completion) (int, error) {
	if len(into) == 0 {
		return 0, nil
	}
	if err := q.entries.reserve(len(into)); err != nil {
		return 0, err
	}
	n := cInt(q.poller.call(q.dev.c.ops.pollCq, q.addr, uintptr(len(into)), q.entries.address(0)))
	if n < 0 {
		return 0, syscall.EIO // the number is the provider's own, not an errno
	}
	for i := range n {
		wc := &q.entries.items[i]
		if wc.wcFlags&kernelWithInvalidate != 0 && q.dev.limits.vendorID == driver.VendorSoftRoCE {
			wc.wcFlags |= uint32(driver.WithInvalidate)
		}
		completionFromC(&into[i], wc)
	}
	if n > 0 && q.counted.inUse.Load() {
		q.counted.note(into[:n])
	}
	return n, nil
}

// kernelWithInvalidate is the kernel's own flag, which rxe hands over untranslated.
const kernelWithInvalidate = 1 << 2

// completionFromC drops the fields that a provider leaves undefined.
func completionFromC(c *driver.Completion, wc *cWC) {
	*c = driver.Completion{ID: wc.wrID, QPN: wc.qpNum, Status: driver.Status(wc.status)}
	if c.Status != driver.Success {
		c.VendorError = wc.vendorErr
		return
	}
	c.Op = driver.CompletionOp(wc.opcode)
	if c.Op < driver.DidRecv {
		if c.Op >= driver.DidRead && c.Op <= driver.DidFetchAdd {
			c.Bytes = wc.byteLen
		}
		return
	}
	c.Bytes, c.SourceQPN, c.SourceLID, c.ServiceLevel = wc.byteLen, wc.srcQp, wc.slid, wc.sl
	c.Flags = driver.CompletionFlags(wc.wcFlags) & (driver.WithGRH | driver.WithImm | driver.WithInvalidate)
	switch {
	case c.Flags&driver.WithImm != 0:
		c.Imm = bits.ReverseBytes32(wc.immData)
	case c.Flags&driver.WithInvalidate != 0:
		c.Imm = wc.immData
	}
}

func (q *cq) Arm(solicitedOnly bool) error {
	solicitedOnly = solicitedOnly && !q.dev.habits.NoSolicitedEvents // too many are better than none
	return status(q.armFrame.call(q.dev.c.ops.reqNotifyCq, q.addr, uintptr(cBool(solicitedOnly))))
}

func (q *cq) Close() error {
	q.entries.free()
	return q.dev.destroy(verbs.destroyCQ, q.addr)
}
