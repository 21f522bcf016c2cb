//go:build linux

package rdma_test

import (
	"context"
	"sync"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestReceiveQueueFills(t *testing.T) {
	_, b := pair(t, rdma.QPConfig{RecvDepth: 5})
	depth := b.qp.Capacity().RecvDepth
	n, err := b.qp.PostRecv(make([]rdma.RecvRequest, 4*depth))
	refused(t, err, syscall.ENOMEM, "full")
	if n < depth || b.strict() && n != depth {
		t.Fatalf("a queue of %d took %d receives", depth, n)
	}
}

func TestSendSlotsAreFreedByPolling(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{SendDepth: 8})
	depth := a.qp.Capacity().SendDepth
	write := b.access(rdma.OpWrite, 0, a.sges(0, 8))
	list := make([]rdma.SendRequest, 4*depth)
	for i := range list {
		list[i] = write
	}
	list[depth-1].Flags = rdma.Signaled
	ok(t, a.cq.Arm())
	n, err := a.qp.PostSend(list)
	refused(t, err, syscall.ENOMEM, "full")
	if n < depth || a.strict() && n != depth {
		t.Fatalf("a queue of %d took %d requests", depth, n)
	}
	a.woken()
	if a.strict() { // the requests have ended, but nobody has seen that
		refused(t, a.try(write), syscall.ENOMEM)
	}
	ok(t, new(a.next()).Err())
	a.post(list[:depth]...)
	ok(t, new(a.next()).Err())
}

func TestCQOverflowRaisesAnEvent(t *testing.T) {
	a, b := openEnd(t, deviceName), openEnd(t, peerName).withQP(rdma.QPConfig{})
	small := own(a.dev.NewCQ(rdma.CQConfig{Depth: 2}))(t)
	a = a.withQP(rdma.QPConfig{SendCQ: small, SendDepth: 2*small.Depth() + 2})
	connect(a, b)
	write := b.access(rdma.OpWrite, 0, a.sges(0, 8))
	write.Flags = rdma.Signaled
	for range 2*small.Depth() + 2 {
		if a.try(write) != nil { // the queue pair may fail with its CQ
			break
		}
	}
	equal(t, "the event's subject", a.event(rdma.EventCQError).CQ, small)
}

func (e *end) woken() {
	e.t.Helper()
	cq, err := e.ch.Wait(within(e.t, patience))
	ok(e.t, err)
	equal(e.t, "the queue that woke", cq, e.cq)
}

func (e *end) notWoken() {
	e.t.Helper()
	_, err := e.ch.Wait(within(e.t, quietTime))
	refused(e.t, err, context.DeadlineExceeded)
}

func TestArmingIsOneShot(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	deliver := func() {
		b.expect(1, nil)
		a.do(message(nil))
		a.settle(b)
	}
	deliver()
	b.notWoken()
	ok(t, b.cq.Arm())
	if b.dev.Info().Software || !b.strict() { // a card may raise an event for what is waiting
		b.notWoken()
	}
	deliver()
	b.woken()
	deliver()
	b.notWoken()
	equal(t, "the completions", len(b.poll(make([]rdma.Completion, 8))), 3)

	ok(t, b.cq.Arm())
	ok(t, b.cq.Arm())
	deliver()
	for _, want := range []int{1, 0} {
		n, err := b.ch.Drain()
		ok(t, err)
		equal(t, "the events", n, want)
	}
}

func TestSolicitedArming(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	b.expect(1, nil)
	b.expect(2, nil)
	ok(t, b.cq.ArmSolicited())
	a.do(message(nil))
	b.received(1, 0)
	if !b.habits().NoSolicitedEvents {
		b.notWoken()
	}
	a.do(rdma.SendRequest{Op: rdma.OpSend, Flags: rdma.Solicited})
	b.woken()
}

func TestChannelDescriptorIsReadableWithAnEvent(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	ok(t, a.cq.Arm())
	a.settle(b)
	eventually(t, "a readable descriptor", func() bool {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(a.ch.FD()), Events: unix.POLLIN}}, 0)
		return err == nil && n == 1
	})
	ok(t, a.cq.Close()) // with its event unread, which must not block
	ok(t, a.qp.Close())
	a.notWoken()
}

func TestSleepingPingPongLosesNoWakeUp(t *testing.T) {
	const rounds = 200
	a, b := pair(t, rdma.QPConfig{})
	ctx := within(t, 3*patience)
	var wg sync.WaitGroup
	a.expect(0, nil)
	b.expect(0, nil)
	a.post(message(nil))
	for _, e := range []*end{a, b} {
		wg.Go(func() {
			if err := e.echo(ctx, rounds, e == a); err != nil {
				t.Error(err)
			}
		})
	}
	wg.Wait()
}

// echo answers messages, and sleeps whenever its queue is empty.
func (e *end) echo(ctx context.Context, rounds int, began bool) (err error) {
	var got [1]rdma.Completion
	for armed := false; rounds > 0 && err == nil; {
		var n int
		switch n, err = e.cq.Poll(got[:]); {
		case err != nil:
		case n == 0 && !armed:
			armed, err = true, e.cq.Arm()
		case n == 0:
			armed = false
			_, err = e.ch.Wait(ctx)
		case got[0].Op == rdma.DidRecv:
			rounds--
			if _, err = e.qp.PostRecv([]rdma.RecvRequest{{}}); err == nil && (rounds > 0 || !began) {
				err = e.try(rdma.SendRequest{Op: rdma.OpSend, Flags: rdma.Signaled})
			}
		default:
			err = got[0].Err()
		}
	}
	return err
}

func TestWaitersEndOneByOne(t *testing.T) {
	e := openEnd(t, deviceName)
	for _, w := range []struct {
		wait  func(context.Context) error
		close func() error
	}{
		{func(ctx context.Context) error { _, err := e.ch.Wait(ctx); return err }, e.ch.Close},
		{func(ctx context.Context) error { _, err := e.dev.NextEvent(ctx); return err }, e.dev.Close},
	} {
		patient := make(chan error, 2)
		for range 2 {
			go func() { patient <- w.wait(t.Context()) }()
		}
		for range 3 {
			refused(t, w.wait(within(t, time.Millisecond)), context.DeadlineExceeded)
		}
		equal(t, "the waits that ended early", len(patient), 0)
		ok(t, w.close())
		refused(t, <-patient, rdma.ErrClosed)
		refused(t, <-patient, rdma.ErrClosed)
		refused(t, w.wait(t.Context()), rdma.ErrClosed)
	}
}

func TestSRQServesManyQPs(t *testing.T) {
	client, server := openEnd(t, deviceName), openEnd(t, peerName)
	srq := server.srq(rdma.SRQConfig{Depth: 8})
	if srq == nil {
		return
	}
	for id := range 4 {
		_, err := srq.PostRecv([]rdma.RecvRequest{{ID: uint64(id), SGEs: server.sges(id*8, 8)}})
		ok(t, err)
	}
	ok(t, srq.SetLimit(3))
	refused(t, srq.SetLimit(9), syscall.EINVAL, "limit")
	fill(client.buf, 1)
	for id := range 3 {
		a, b := client.withQP(rdma.QPConfig{}), server.withQP(rdma.QPConfig{SRQ: srq})
		connect(a, b)
		a.do(message(a.sges(id*8, 8)))
		equal(t, "the QP that received", b.received(uint64(id), 8).QPN, b.qp.Number())
		_, err := b.qp.PostRecv([]rdma.RecvRequest{{}})
		refused(t, err, syscall.EINVAL, "SRQ")
		if id == 1 {
			equal(t, "the event's subject", server.event(rdma.EventSRQLimit).SRQ, srq)
		}
		ok(t, b.qp.Fail())
		if id == 2 && !b.iWARP() {
			for server.event(rdma.EventLastRequestReached).QP != b.qp {
				t.Log("an earlier queue pair's event")
			}
		}
	}
	sameBytes(t, server.buf[:24], client.buf[:24])
	server.quiet() // a failed QP does not flush the last receive
	_, err := srq.PostRecv(make([]rdma.RecvRequest, 100))
	refused(t, err, syscall.ENOMEM, "full")
}
