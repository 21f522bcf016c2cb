//go:build linux

package pollers_test

import (
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

// eachReceiver runs test on a pair whose b has its own receives, and on one where it shares them.
func eachReceiver(t *testing.T, test func(r *rig, a, b *pollers.Queue)) {
	t.Run("own", func(t *testing.T) {
		r := start(t)
		a, b := r.pair(rdma.QPConfig{RecvSGE: 2})
		test(r, a, b)
	})
	t.Run("shared", func(t *testing.T) {
		r := start(t)
		srq, err := r.poller.NewSRQ(r.pd, rdma.RC, rdma.SRQConfig{RecvSGE: 2})
		r.check(err)
		b, err := srq.NewQueue(rdma.QPConfig{})
		r.check(err)
		a := r.queue(rdma.QPConfig{})
		r.connect(a.QP(), b.QP())
		test(r, a, b)
	})
}

func TestTheDeviceGetsNoReceiveUnder64Bytes(t *testing.T) {
	eachReceiver(t, func(r *rig, a, b *pollers.Queue) {
		var posted int
		b.WatchReceives(func(bytes int) { posted = bytes })
		for _, sizes := range [][]int{nil, {1}, {30, 33}, {64}, {1, 64}} {
			src, data := r.filled(sizes...)
			dst, _ := r.filled(sizes...)
			received := b.Recv(r.ctx, dst...)
			r.wantBytes(a.Send(r.ctx, src...), len(data))
			if got, err := received.Wait(r.ctx); err != nil || got.Bytes != len(data) || posted != max(len(data), 64) {
				r.Fatalf("%v was posted as %d bytes, and gave %+v, %v", sizes, posted, got, err)
			}
			r.wantData(data, dst...)
		}
	})
}

func TestOverflowIntoThePaddingFailsTheQueue(t *testing.T) {
	eachReceiver(t, func(r *rig, a, b *pollers.Queue) {
		whole, before := r.filled(64)
		dst, err := whole[0].Slice(0, 8)
		r.check(err)
		received := b.Recv(r.ctx, dst)
		a.Send(r.ctx, r.alloc(64))
		_, err = received.Wait(r.ctx)
		if failure, ok := errors.AsType[*rdma.CompletionError](err); !ok || failure.Status != rdma.LocalLengthError {
			r.Fatalf("got %v", err)
		}
		if !slices.Equal(whole[0].Bytes()[8:], before[8:]) {
			r.Fatal("the excess landed behind the receive")
		}
		testenv.Eventually(r, "the queue pair fails", func() bool {
			attr, err := b.QP().Query()
			return err == nil && attr.State == rdma.StateError
		})
		r.wantFailure(b.Send(r.ctx))
	})
}

func TestShortReceiveWithEverySGE(t *testing.T) {
	r := start(t)
	attr := r.dev.Attr()
	a, b := r.pair(rdma.QPConfig{RecvSGE: attr.MaxSGE})
	dst, _ := r.filled(slices.Repeat([]int{1}, attr.MaxSGE)...)
	received := b.Recv(r.ctx, dst...)
	if r.dev.Info().Software || attr.VendorID == driver.VendorMellanox {
		r.wantError(received, syscall.EINVAL)
		received = b.Recv(r.ctx, dst[1:]...)
	}
	r.wantBytes(a.Send(r.ctx, r.alloc(2)), 2)
	r.wantBytes(received, 2)
}

func TestNothingIsDeliveredAfterAnOverflow(t *testing.T) {
	eachReceiver(t, func(r *rig, a, b *pollers.Queue) {
		message := r.alloc(16)
		received := []*pollers.Future{b.Recv(r.ctx, r.alloc(16)), b.Recv(r.ctx, r.alloc(8)), b.Recv(r.ctx, r.alloc(16)), b.Recv(r.ctx, r.alloc(16))}
		b.DelayFailure(func() {
			for range received {
				r.wantBytes(a.Send(r.ctx, message), 16)
			}
			_, err := received[0].Wait(r.ctx)
			r.check(err)
			for i, want := range []rdma.Status{rdma.LocalLengthError, rdma.Flushed, rdma.Flushed} {
				_, err := received[i+1].Wait(r.ctx)
				if failure, ok := errors.AsType[*rdma.CompletionError](err); !ok || failure.Status != want {
					r.Fatalf("receive %d gave %v, want %v", i+1, err, want)
				}
			}
		})
	})
}

func TestAnOverflowSparesTheOtherQueuesOfAnSRQ(t *testing.T) {
	r := start(t)
	srq, err := r.poller.NewSRQ(r.pd, rdma.RC, rdma.SRQConfig{})
	r.check(err)
	pair := func() (a, b *pollers.Queue) {
		b, err := srq.NewQueue(rdma.QPConfig{})
		r.check(err)
		a = r.queue(rdma.QPConfig{})
		r.connect(a.QP(), b.QP())
		return a, b
	}
	works := func(a, b *pollers.Queue) {
		received := srq.Recv(r.ctx, r.alloc(8))
		a.Send(r.ctx, r.alloc(8))
		r.want(received, pollers.Result{Bytes: 8, QPN: b.QP().Number()})
	}
	a, b := pair()
	c, d := pair()
	received := srq.Recv(r.ctx, r.alloc(8))
	a.Send(r.ctx, r.alloc(16))
	r.wantFailure(received)
	works(c, d)
	r.check(b.Close())
	works(pair()) // which may have b's number
}
