//go:build card && linux && (amd64 || arm64) && !noverbs

package mem

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestCardGivesNoWritableWindowARelaxedParent(t *testing.T) {
	simcard.Run(t, simcard.Machine{}, func(cards []*simcard.Device) {
		device, err := rdma.Open(cards[0].Name)
		check(t, err)
		pd, err := device.NewPD()
		check(t, err)
		relaxed := func(key uint32) (is bool) {
			found := false
			for _, region := range cards[0].Regions() { // a key may be reused, so the last counts
				if region.Key == key {
					found, is = true, region.Access&simcard.RelaxedOrdering != 0
				}
			}
			wantEqual(t, "whether the card knows the key", found, true)
			return is
		}
		a := newAllocator(t, 0)
		for _, limit := range []int{unlimited, 64 * mib} {
			d := lockingDomain(pd, func() int { return limit })
			wantEqual(t, "strict for the limit", d.StrictForLimit(), limit != unlimited)
			transfer := func(r Local) {
				u := begin(t, r, true)
				defer u.End()
				key, err := u.Key(d)
				check(t, err)
				wantEqual(t, "a transfer's memory is relaxed", relaxed(key), limit == unlimited)
			}
			lend := func(r Local, writes bool) {
				var u Use
				check(t, u.BeginLease(r, writes, revokerFunc(func() {})))
				defer u.End()
				parent, err := u.MR(d)
				check(t, err)
				wantEqual(t, "a window's parent is relaxed", relaxed(parent.LocalKey()), limit == unlimited && !writes)
			}
			for _, r := range []Local{alloc(t, a, 100), register(t, a, make([]byte, 64*kib))} {
				for range 2 { // so that each use finds the registrations of the others
					transfer(r)
					lend(r, false)
					lend(r, true)
				}
				defer func() { check(t, r.Free()) }()
			}
			check(t, d.Close())
		}
		check(t, pd.Close())
		wantEqual(t, "bytes pinned", cards[0].Counts().Pinned, 0)
		check(t, device.Close())
	})
}
