//go:build card && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"net/netip"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func endOn(t *testing.T, card *simcard.Device, cfg rdma.QPConfig) *end {
	return openEnd(t, card.Name).withQP(cfg)
}

func TestCardConnectFindsAPartition(t *testing.T) {
	machine := simcard.Machine{Cards: []simcard.Card{
		{PKeys: []uint16{0x7fff, 0x8002, 0x8001}}, {PKeys: []uint16{0x7fff, 0x8003, 0x8002}}, {}, {PKeys: []uint16{0x7fff}},
	}}
	simcard.Run(t, machine, func(cards []*simcard.Device) {
		on := func(i int) *end { return endOn(t, cards[i], rdma.QPConfig{}) }
		join := func(a, b *end, want [2]uint16) {
			t.Helper()
			connect(a, b)
			a.settle(b)
			equal(t, "the indexes", [2]uint16{a.query().PKeyIndex, b.query().PKeyIndex}, want)
		}
		join(on(0), on(1), [2]uint16{1, 2})

		a := on(0)
		ok(t, a.qp.Init(rdma.InitAttr{}))
		equal(t, "the index before there is a peer", a.query().PKeyIndex, 2)
		join(a, on(2), [2]uint16{0, 0})

		a = on(0)
		refused(t, a.qp.Init(rdma.InitAttr{PKey: 3}), syscall.EINVAL, "not in partition 0x0003", "0x8002")
		refused(t, a.qp.Init(rdma.InitAttr{PKey: 2, PKeyIndex: 1}), syscall.EINVAL, "both set")
		ok(t, a.qp.Init(rdma.InitAttr{PKey: 1}))
		refused(t, a.qp.Connect(on(1).qp.Endpoint()), syscall.ENETUNREACH, "partition", "0x8001")
		join(a, on(0), [2]uint16{2, 2})

		refused(t, on(3).qp.Connect(on(0).qp.Endpoint()), syscall.ENETUNREACH, "0x7fff (limited)")
	})
}

func TestCardPathHasAHeaderOnlyWhereNeeded(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{}, {}, {NeedsGRH: true}, {Subnet: 1}}}, func(cards []*simcard.Device) {
		for peer, want := range map[int]bool{1: false, 2: true, 3: true} {
			a, b := endOn(t, cards[0], rdma.QPConfig{}), endOn(t, cards[peer], rdma.QPConfig{})
			connect(a, b)
			a.settle(b)
			equal(t, "the headers", [2]bool{a.query().Path.GID != rdma.GID{}, b.query().Path.GID != rdma.GID{}}, [2]bool{want, want})
		}
		refused(t, errorOf(openEnd(t, cards[2].Name).pd.NewAH(rdma.Path{LID: 1})), syscall.EINVAL, "demands a global header")
	})
}

func TestCardOfAmazonIsNotInfiniBand(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{Profile: simcard.EFA}, {Link: simcard.Ethernet}}}, func(cards []*simcard.Device) {
		equal(t, "the best device", own(rdma.Open(""))(t).Info().Name, cards[1].Name)
		port, err := own(rdma.Open(cards[0].Name))(t).Port(1)
		ok(t, err)
		equal(t, "the link layer", port.LinkLayer, rdma.LinkUnspecified)
		equal(t, "the lack of RC", port.NoRC, true)
	})
}

func TestCardSharedByContainersGivesEachItsOwnGID(t *testing.T) {
	card := simcard.Card{Link: simcard.Ethernet, DefaultTOS: 106, ForeignAddrs: []netip.Addr{netip.MustParseAddr("203.0.113.9")}}
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{card}}, func(cards []*simcard.Device) {
		a, b := endOn(t, cards[0], rdma.QPConfig{}), endOn(t, cards[0], rdma.QPConfig{})
		table, err := a.dev.GIDs(1)
		ok(t, err)
		equal(t, "which are foreign", [2]bool{table[1].Foreign, table[3].Foreign}, [2]bool{true, false})
		connect(a, b)
		a.settle(b)
		path := a.query().Path
		equal(t, "the index and the class", [2]int{*path.GIDIndex, int(path.TrafficClass)}, [2]int{3, 106})
	})
}
