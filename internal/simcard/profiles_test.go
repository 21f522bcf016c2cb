//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardShowsItselfAsItsProvider(t *testing.T) {
	want := map[string]string{
		"mlx5":    "mlx5_0 mlx5_core 2c9:101b RC UC UD DC SRQ atomics windows",
		"mana":    "mana_0 mana 1414:3 RC",
		"hfi1":    "hfi1_0 hfi1 1175:24f0 RC UC UD SRQ atomics",
		"qib":     "qib0 ib_qib 1175:7322 RC UC UD SRQ atomics",
		"hns":     "hns_0 hns3 19e5:a222 RC UD SRQ atomics",
		"efa":     "efa_0 efa 1d0f:efa1 UD",
		"irdma":   "irdma0 ice 8086:1592 RC UD",
		"bnxt_re": "bnxt_re0 bnxt_en 14e4:1750 RC UD SRQ atomics",
		"erdma":   "erdma_0 erdma 1ded:107f iWARP RC atomics",
		"cxgb4":   "cxgb4_0 cxgb4 1425:6407 iWARP RC SRQ",
		"ionic":   "ionic_0 ionic 1dd8:1002 RC UD atomics windows",
	}
	var all []simcard.Card
	for _, p := range simcard.Profiles {
		all = append(all, simcard.Card{Profile: p})
	}
	simcard.Run(t, machine(all...), func(c cards) {
		equal(t, "the devices", len(must(ibv.Devices())), len(want))
		for i, info := range must(ibv.Devices()) {
			e := open(t, c[i])
			attr := must(e.dev.Attr())
			link := must(os.Readlink(filepath.Join(c[i].Sysfs(), "device/driver")))
			got := []string{info.Name, filepath.Base(link), fmt.Sprintf("%x:%x", attr.VendorID, attr.PartID)}
			add := func(word string, has bool) {
				if has {
					got = append(got, word)
				}
			}
			add("iWARP", info.IWARP)
			for kind, name := range []string{driver.RC: "RC", driver.UC: "UC", driver.UD: "UD"} {
				add(name, errorOf(e.newQP(driver.QPType(kind), 0)) == nil)
			}
			add("DC", attr.DC)
			add("SRQ", errorOf(e.pd.NewSRQ(4, 1)) == nil)
			add("atomics", attr.Atomics)
			add("windows", attr.Windows && errorOf(e.pd.NewWindow()) == nil)
			equal(t, "a card", strings.Join(got, " "), want[c[i].Profile.Name])
		}
	})
}

func TestCardOfAmazonHasNoLinkLayer(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{Profile: simcard.EFA}), func(c cards) {
		equal(t, "the link layer", queryPortInC().linkLayer, 0)
		equal(t, "the LID", must(open(t, c[0]).dev.Port(1)).LID, 0)
	})
}

// undisguised gives p a vendor whose habits package ibv does not make up for.
func undisguised(p simcard.Profile) simcard.Profile {
	p.Vendor = simcard.Ionic.Vendor
	return p
}

func TestCardTreatsInlineDataAsItsProvider(t *testing.T) {
	const refused = -1
	for _, test := range []struct {
		profile simcard.Profile
		granted int    // of 128 bytes
		carries string // of a short write whose buffer then changes
		long    error  // from a post of 64 bytes
	}{
		{undisguised(simcard.Mana), 128, "new", nil},
		{simcard.HFI1, 0, "new", nil},
		{simcard.QIB, 0, "new", nil},
		{simcard.HNS, 32, "old", syscall.EINVAL},
		{simcard.IRDMA, refused, "old", nil},
		{simcard.BnxtRE, refused, "old", nil},
		{simcard.Ionic, 128, "old", nil},
	} {
		t.Run(test.profile.Name, func(t *testing.T) {
			simcard.Run(t, machine(simcard.Card{Profile: test.profile}), func(c cards) {
				a, b := pair(t, c[0], c[0])
				granted := refused
				if qp, err := a.newQP(driver.RC, 128); err == nil {
					granted = qp.Capacity().Inline
				}
				equal(t, "the size granted", granted, test.granted)
				equal(t, "what arrives", carried(c[0], a, b, driver.Inline), test.carries)
				long := a.on(b, driver.OpWrite, 64)
				long.Flags |= driver.Inline
				gives(t, "a longer post", a.try(long), test.long)
			})
		})
	}
}

func TestCardOfAzureHoldsFewReads(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{Profile: undisguised(simcard.Mana)}), func(c cards) {
		a, b := pair(t, c[0], c[0])
		for regions, room := range map[int]int{1: 128, 2: 64} {
			read := a.on(b, driver.OpRead, 8)
			read.SGEs = slices.Repeat(read.SGEs, regions)
			c[0].Stall()
			n, err := a.qp.PostSend(slices.Repeat([]driver.SendRequest{read}, 200))
			gives(t, "a read too many", err, syscall.EINVAL)
			equal(t, "the reads that fit", n, room)
			c[0].Up()
			for range n {
				equal(t, "a read", a.next().Status, driver.Success)
			}
		}
		gives(t, "an atomic", a.try(a.on(b, driver.OpFetchAdd, 8)), syscall.EINVAL)
		check(a.move(driver.StateError, driver.AttrState))
		gives(t, "a post to be flushed", a.try(a.on(b, driver.OpWrite, 8)), driver.QPFailed(a.qp.Number()))
	})
}

func TestCardReadsIntoAsManyRegionsAsItsProvider(t *testing.T) {
	strict := simcard.IRDMA
	strict.MaxReadSGE = 1
	silent := strict
	silent.DropsReadSGEs = true
	simcard.Run(t, machine(simcard.Card{Profile: strict}, simcard.Card{Profile: silent}), func(c cards) {
		for i, want := range []error{syscall.EINVAL, nil} {
			a, b := pair(t, c[i], c[i])
			copy(b.buf, "abcd")
			read := a.on(b, driver.OpRead, 2)
			read.SGEs = append(read.SGEs, a.sge(2, 2))
			if gives(t, "a read into two regions", a.try(read), want); want == nil {
				equal(t, "the read", a.next().Status, driver.Success)
				equal(t, "its bytes", string(a.buf[:4]), "ab\x00\x00")
			}
		}
	})
}
