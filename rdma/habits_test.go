//go:build card && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"errors"
	"slices"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

// onProfile runs test on a connected pair of one simulated card.
func onProfile(t *testing.T, p simcard.Profile, cfg rdma.QPConfig, test func(card *simcard.Device, a, b *end)) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{Profile: p}}}, func(cards []*simcard.Device) {
		deviceName, peerName = cards[0].Name, cards[0].Name
		a, b := pair(t, cfg)
		test(cards[0], a, b)
	})
}

// namelessMana is as Linux 6.12 shows it.
func namelessMana() simcard.Profile {
	p := simcard.Mana
	p.Vendor, p.Part, p.PCIVendor = 0, 0, p.Vendor
	return p
}

func TestCardGrantsOnlyInlineBytesThatItCopies(t *testing.T) {
	unknown, chelsio := simcard.Mana, simcard.CXGB4
	hip09 := simcard.HNS
	hip09.Name, hip09.MaxInline = "hip09", 512
	broadcom := simcard.BnxtRE
	broadcom.MaxInline = 480
	unknown.Name, unknown.Vendor, chelsio.Node = "unknown", 0x1234, simcard.ChannelAdapter
	for _, test := range []struct {
		profile simcard.Profile
		granted int
	}{{simcard.Mana, 0}, {unknown, 0}, {simcard.HFI1, 0}, {simcard.HNS, 32}, {hip09, 32}, {broadcom, 0}, {chelsio, 280}} {
		t.Run(test.profile.Name, func(t *testing.T) {
			onProfile(t, test.profile, rdma.QPConfig{Inline: 400}, func(card *simcard.Device, a, b *end) {
				n := a.qp.Capacity().Inline
				equal(t, "the size granted", n, test.granted)
				r := rdma.SendRequest{Op: rdma.OpSend, SGEs: a.sges(0, n+1), Flags: rdma.Inline}
				refused(t, a.try(r), syscall.EINVAL, "Inline of", "without the flag")

				want := slices.Clone(fill(a.buf[:n], 5))
				b.expect(1, b.sges(0, 400))
				card.Stall()
				r.SGEs = a.sges(0, n)
				a.post(r)
				clear(a.buf)
				card.Up()
				b.received(1, n)
				sameBytes(t, b.buf[:n], want)
			})
		})
	}
}

func TestCardMovesNothingForAnEmptyRequest(t *testing.T) {
	onProfile(t, simcard.IRDMA, rdma.QPConfig{}, func(_ *simcard.Device, a, b *end) {
		fill(a.buf[:100], 1)
		a.do(b.access(rdma.OpWrite, 0, a.sges(0, 100))) // whose SGE a provider could find again
		a.do(b.access(rdma.OpWrite, 200, nil))
		untouched(t, b.buf[200:300])
		a.do(b.access(rdma.OpRead, 200, nil))
		sameBytes(t, a.buf[:100], b.buf[:100])

		b.expect(1, b.sges(400, 100))
		a.do(message(nil))
		b.received(1, 0)
		b.expect(2, nil)
		a.post(message(a.sges(0, 100)))
		b.failed(b.next(), rdma.LocalLengthError)
		untouched(t, b.buf[400:500])
	})
}

func TestCardOfIntelSendsEveryPartOfInlineData(t *testing.T) {
	onProfile(t, simcard.IRDMA, rdma.QPConfig{Inline: 48, SendSGE: 3}, func(_ *simcard.Device, a, b *end) {
		fill(a.buf[:300], 1)
		list := []rdma.SendRequest{b.access(rdma.OpWrite, 0, a.sges(0, 8, 100, 40)), b.access(rdma.OpWrite, 48, a.sges(200, 1, 20, 2, 50, 3))}
		list[0].Flags, list[1].Flags = rdma.Inline, rdma.Inline
		ok(t, errorOf(a.qp.PostSend(list)))
		a.do(b.access(rdma.OpRead, 0, a.sges(1000, 54)))
		sameBytes(t, a.buf[1000:1054], slices.Concat(a.buf[:8], a.buf[100:140], a.buf[200:201], a.buf[20:22], a.buf[50:53]))
	})
}

func TestCardOfAzureIsRefusedLikeAnyOther(t *testing.T) {
	onProfile(t, namelessMana(), rdma.QPConfig{SendDepth: 256}, func(card *simcard.Device, a, b *end) {
		ok(t, a.cq.ArmSolicited())
		refused(t, a.try(rdma.SendRequest{Op: rdma.OpSendInvalidate}), errors.ErrUnsupported)
		refused(t, a.try(b.access(rdma.OpWrite, 0, a.sges(0, 4, 8, 4))), syscall.EINVAL, "SendSGE of 1")
		refused(t, errorOf(a.qp.PostRecv([]rdma.RecvRequest{{SGEs: a.sges(0, 4, 8, 4)}})), syscall.EINVAL, "limit of 1")
		equal(t, "MaxSGE", a.dev.Attr().MaxSGE, 1)
		card.Stall()
		n, err := a.qp.PostSend(slices.Repeat([]rdma.SendRequest{b.access(rdma.OpRead, 0, a.sges(0, 8))}, 200))
		refused(t, err, syscall.ENOMEM, "the queue is full")
		equal(t, "the reads that fit", n, 128)
		ok(t, a.qp.Fail())
		for _, err := range []error{a.try(b.access(rdma.OpRead, 0, a.sges(0, 8))), errorOf(a.qp.PostRecv([]rdma.RecvRequest{{}}))} {
			if failure, _ := errors.AsType[*rdma.CompletionError](err); failure == nil || failure.Status != rdma.Flushed {
				t.Errorf("a post to a failed queue pair gave %v", err)
			}
		}
	})
}
