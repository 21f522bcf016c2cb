package runtime_test

import (
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

// sparseRegions fills size bytes with regions of 1 KiB, and keeps one for every 25
// pages. A device has read each of those, and so has registered what lies around it.
func sparseRegions(t *testing.T, a rdmatest.End, remote mr.RemoteMemoryRegion, size int) (kept []mr.LocalMemoryRegion) {
	var rest []mr.LocalMemoryRegion
	for i := range size >> 10 {
		r, err := a.Runtime.Alloc(1 << 10)
		check(t, err)
		if i%(25*os.Getpagesize()>>10) != 0 {
			rest = append(rest, r)
			continue
		}
		t.Cleanup(func() { check(t, r.Free()) })
		copy(r.Bytes(), pattern(uint64(len(kept)), r.Len()))
		check(t, a.Conn.Write(testenv.Context(t), remote, r))
		kept = append(kept, r)
	}
	for _, r := range rest {
		check(t, r.Free())
	}
	return kept
}

func TestFreePagesAreReturned(t *testing.T) {
	const limit, large = 4 << 20, 128 << 10
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		t.Parallel()
		cfg.MaxMemory = limit
		a, b := rdmatest.Pair(t, cfg)
		ctx, data := testenv.Context(t), pattern(1, 2*large)
		theirs, _, remote := share(t, b, a, data, mr.Read|mr.Write)
		scratch := slice(t, remote, large, large)
		kept := sparseRegions(t, a, scratch, limit)

		// To the budget at once, and to the system in time.
		r, err := a.Runtime.Alloc(large)
		check(t, err)
		check(t, a.Conn.Read(ctx, remote, r))
		wantBytes(t, r.Bytes(), data[:large])
		check(t, r.Free())
		testenv.Eventually(t, "the pages are returned", func() bool { return a.Runtime.Stats().SlabBytes < limit/4 })

		// The device sees the same pages as the process, both those that stayed and those that come back.
		for i, r := range kept[:8] {
			check(t, a.Conn.Write(ctx, slice(t, scratch, i*r.Len(), r.Len()), r))
			again := region(t, a.Runtime, make([]byte, 5000))
			check(t, a.Conn.Read(ctx, remote, again))
			wantBytes(t, again.Bytes(), data[:5000])
		}
		wantUsable(t, a, b)
		for i, r := range kept[:8] {
			wantBytes(t, theirs.Bytes()[large+i*r.Len():][:r.Len()], pattern(uint64(i), r.Len()))
		}
	})
}
