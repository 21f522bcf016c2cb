//go:build card && linux && (amd64 || arm64) && !noverbs

package pollers_test

import (
	"slices"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestCardOfAzureTakesAnyReadAndNothingInline(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{Profile: simcard.Mana}}}, func(cards []*simcard.Device) {
		t.Setenv("VERBENA_TEST_DEVICE", cards[0].Name)
		r := start(t)
		a, b := r.pair(rdma.QPConfig{SendDepth: 512, Inline: 64})
		r.wantError(a.Post(r.ctx, pollers.Request{Op: rdma.OpSend, Flags: rdma.Inline}, r.alloc(8)), syscall.EINVAL)

		const regions, size = 400, 8
		src, data := r.filled(regions * size)
		dst, _ := r.filled(slices.Repeat([]int{size}, regions)...)
		remote := r.expose(b, src[0], mr.Read)
		cards[0].Stall()
		read := a.Read(r.ctx, remote, dst...)
		cards[0].Up()
		r.wantBytes(read, len(data))
		r.wantData(data, dst...)

		r.check(a.QP().Fail())
		r.wantFailure(a.Send(r.ctx))
		r.wantFailure(a.Recv(r.ctx))
	})
}
