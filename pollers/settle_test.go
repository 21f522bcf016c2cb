//go:build linux

package pollers_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestASliceSettlesOnlyWhenItsAbandonedRequestEnds(t *testing.T) {
	for name, end := range map[string]func(r *rig, a, b *pollers.Queue){
		"arrives": func(r *rig, a, _ *pollers.Queue) { r.wantBytes(a.Send(r.ctx, r.alloc(64)), 64) },
		"fails":   func(r *rig, _, b *pollers.Queue) { r.check(b.QP().Fail()) },
		"closes":  func(r *rig, _, b *pollers.Queue) { r.check(b.Close()) },
	} {
		t.Run(name, func(t *testing.T) {
			r := start(t)
			a, b := r.pair(rdma.QPConfig{})
			part, err := r.alloc(256).Slice(64, 64)
			r.check(err)
			_, err = b.Recv(r.ctx, part).Wait(r.briefly())
			testenv.WantError(t, err, pollers.ErrInFlight)
			testenv.WantError(t, part.Settle(r.briefly()), context.DeadlineExceeded)
			end(r, a, b)
			r.check(part.Settle(r.ctx))
		})
	}
}

func TestNothingLandsAfterABrokenCQHasResolvedAReceive(t *testing.T) {
	r := start(t)
	other, err := pollers.New(pollers.Config{})
	r.check(err)
	defer other.Close()
	a, err := other.NewQueue(r.pd, rdma.QPConfig{})
	r.check(err)
	b := r.queue(rdma.QPConfig{})
	r.connect(a.QP(), b.QP())
	dst, before := r.filled(64)
	received, broken := b.Recv(r.ctx, dst...), errors.New("broken")
	b.BreakCQ(broken)
	r.wantError(received, broken)
	_, _ = a.Send(r.ctx, r.alloc(64)).Wait(r.briefly())
	if !slices.Equal(dst[0].Bytes(), before) {
		t.Fatal("a message landed in memory that was the caller's again")
	}
}
