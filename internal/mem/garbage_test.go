//go:build linux && !race

package mem

import (
	"fmt"
	"testing"

	"github.com/verbena-rdma/verbena/internal/garbage"
)

func TestNoGarbage(t *testing.T) {
	d := newDomain(t)
	for _, traced := range []bool{false, true} {
		a := newAllocator(t, 0)
		if traced {
			a.Trace()
		}
		var request, lease Use
		revoker := revokerFunc(lease.End)
		regions := make([]Local, 0, 300)
		for _, n := range sizes {
			cycle := func() {
				for regions = regions[:0]; len(regions) < min(cap(regions), 2+mib/(n+1)); {
					regions = append(regions, alloc(t, a, n))
				}
				check(t, request.Begin(slice(t, regions[0], 0, n), true))
				check(t, lease.BeginLease(regions[0], true, revoker))
				_, err := request.Key(d)
				check(t, err)
				freeAll(t, regions)
				request.End()
			}
			garbage.Check(t, fmt.Sprintf("%d bytes, traced %v", n, traced), 100, 0, cycle)
		}
	}
}

func TestNoGarbageAtTheLimit(t *testing.T) {
	a := newAllocator(t, 64*kib)
	defer freeAll(t, exhaust(t, a, 4096))
	garbage.Check(t, "a refusal", 100, 0, func() {
		_, err := a.Alloc(4096)
		wantErr(t, err, ErrNoMemory)
	})
}
