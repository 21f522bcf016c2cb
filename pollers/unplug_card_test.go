//go:build card && linux && (amd64 || arm64) && !noverbs

package pollers_test

import (
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestCardUnpluggedResolvesEveryFuture(t *testing.T) {
	for name, c := range map[string]struct {
		mode pollers.Mode
		mute bool
	}{
		"adaptive":           {mode: pollers.Adaptive},
		"busy":               {mode: pollers.Busy},
		"sleep on Linux 5.7": {mode: pollers.Sleep, mute: true},
	} {
		t.Run(name, func(t *testing.T) {
			t.Setenv("VERBENA_TEST_DEVICE", "mlx5_0")
			simcard.Run(t, simcard.Machine{MuteChannels: c.mute}, func(cards []*simcard.Device) {
				r := newRig(t, pollers.Config{Mode: c.mode})
				a, b := r.pair(rdma.QPConfig{SendDepth: 4})
				srq, err := r.poller.NewSRQ(r.pd, rdma.RC, rdma.SRQConfig{})
				r.check(err)
				shared, err := srq.NewQueue(rdma.QPConfig{})
				r.check(err)
				r.connect(shared.QP(), r.queue(rdma.QPConfig{}).QP())
				own, err := r.memory.Register(make([]byte, 4096))
				r.check(err)
				r.made = append(r.made, own)
				remote := r.expose(b, r.alloc(4096), mr.Read|mr.Write)

				cards[0].Stall()
				futures := []*pollers.Future{
					b.Recv(r.ctx, r.alloc(64)), srq.Recv(r.ctx, r.alloc(64)),
					a.Write(r.ctx, remote, own), a.Read(r.ctx, remote, r.alloc(4096)),
				}
				time.AfterFunc(moment, cards[0].Unplug)
				for _, f := range futures {
					r.wantError(f, syscall.EIO)
				}
				_, err = a.Send(r.ctx, own).Wait(r.ctx)
				testenv.WantText(t, err, "unplugged")
				r.check(a.Close())
				r.check(srq.Close())
			})
		})
	}
}
