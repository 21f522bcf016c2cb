//go:build card && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"net/netip"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func show(t *testing.T, card *simcard.Device, file, text string) {
	t.Helper()
	ok(t, os.WriteFile(filepath.Join(card.Sysfs(), file), []byte(text+"\n"), 0))
}

func TestCardPartitionTableLastsUntilAnEvent(t *testing.T) {
	simcard.Run(t, simcard.Machine{}, func(cards []*simcard.Device) {
		card, dev := cards[0], own(rdma.Open(cards[0].Name))(t)
		const entry = "ports/1/pkeys/0"
		first := func() uint16 { return must(dev.PKeys(1))[0] }
		synctest.Test(t, func(t *testing.T) {
			show(t, card, entry, "")
			equal(t, "the length of a table that cannot be read", len(must(dev.PKeys(1))), 0)
			show(t, card, entry, "0xffff")
			time.Sleep(10 * time.Second)
			equal(t, "the key once it can be read", first(), 0xffff)

			show(t, card, entry, "0x8001")
			time.Sleep(time.Hour)
			equal(t, "the key with no event", first(), 0xffff)
			card.Down()
			equal(t, "the key with an event unread", first(), 0x8001)

			show(t, card, entry, "0x8002")
			must(dev.NextEvent(t.Context()))
			equal(t, "the key after the event", first(), 0x8002)
		})
	})
}

func TestCardAddressHandlesShareRecentAnswers(t *testing.T) {
	card := simcard.Card{Link: simcard.Ethernet, GlobalTrafficClass: 96, ForeignAddrs: []netip.Addr{netip.MustParseAddr("203.0.113.9")}}
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{card}}, func(cards []*simcard.Device) {
		e := openEnd(t, cards[0].Name)
		class := func() uint8 {
			class, _, err := e.dev.DefaultTrafficClass(1)
			ok(t, err)
			return class
		}
		synctest.Test(t, func(t *testing.T) {
			gid := must(e.dev.RecommendedGID(1, netip.Addr{}))
			garbage := testing.AllocsPerRun(20, func() { ok(t, must(e.pd.NewAH(rdma.Path{GID: gid.GID})).Close()) })
			if t.Logf("%v allocations", garbage); garbage > 30 {
				t.Errorf("an address handle took %v allocations, as if it had asked netlink or sysfs", garbage)
			}
			equal(t, "whether the other's GID is still foreign", must(e.dev.GIDs(1))[1].Foreign, true)

			show(t, cards[0], "tc/1/traffic_class", "Global tclass=104")
			equal(t, "the class at once", class(), 96)
			time.Sleep(time.Second)
			equal(t, "the class a second later", class(), 104)
		})
	})
}
