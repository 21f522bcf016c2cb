//go:build linux

package mem

import (
	"bytes"
	"math"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/fstest"
)

var sizes = []int{0, 1, 64, 65, 700, 2048, 2049, 4096, 4097, 64 * kib, 64*kib + 1, mib, 5*mib + 3}

func fill(buf []byte, v byte) {
	for n := copy(buf, []byte{v}); n < len(buf); {
		n += copy(buf[n:], buf[:n])
	}
}

func filledWith(buf []byte, v byte) bool { return bytes.Count(buf, []byte{v}) == len(buf) }

func TestAllocIsZeroedAndAligned(t *testing.T) {
	a := newAllocator(t, 0)
	for range 2 {
		for _, n := range sizes {
			r := alloc(t, a, n)
			buf := r.Bytes()
			if buf == nil || len(buf) != n || cap(buf) != n || !filledWith(buf, 0) {
				t.Fatalf("Alloc(%d): len %d, cap %d, zeroed %v", n, len(buf), cap(buf), filledWith(buf, 0))
			}
			if r.Addr()%64 != 0 || n >= pageSize && r.Addr()%pageSize != 0 {
				t.Fatalf("Alloc(%d) is at %#x", n, r.Addr())
			}
			fill(buf, 0xff)
			check(t, r.Free())
		}
	}
}

func TestBadSizesAndLimits(t *testing.T) {
	for _, c := range []struct {
		limit int64
		n     int
		want  error
		word  string
	}{
		{0, -1, ErrOutOfRange, "negative"},
		{0, math.MinInt, ErrOutOfRange, "negative"},
		{0, math.MaxInt, ErrNoMemory, "MaxMemory"},
		{math.MaxInt64, math.MaxInt, ErrNoMemory, "MaxMemory"},
		{mib, mib + 1, ErrNoMemory, "MaxMemory (1048576 bytes)"},
		{1000, 1, ErrNoMemory, "MaxMemory (1000 bytes)"},
		{-5, 0, ErrNoMemory, "MaxMemory is -5"},
	} {
		_, err := newAllocator(t, c.limit).Alloc(c.n)
		wantErr(t, err, c.want, c.word)
	}
}

func exhaust(t *testing.T, a *Allocator, n int) (regions []Local) {
	for {
		r, err := a.Alloc(n)
		if err != nil {
			wantErr(t, err, ErrNoMemory, "MaxMemory")
			return regions
		}
		regions = append(regions, r)
	}
}

// Each size must take over the memory that the one before has left in caches and idle slabs.
func TestSmallLimitsAreUsableInFull(t *testing.T) {
	for _, limit := range []int{64 * kib, mib} {
		a := newAllocator(t, int64(limit))
		for _, n := range []int{64, limit, 4096, 40 * kib, 1024, 64 * kib, 12 * kib, limit / 2} {
			regions := exhaust(t, a, n)
			if len(regions) < limit/n*9/10 || len(regions) == 0 || a.Stats().SlabBytes > int64(limit) {
				t.Errorf("limit %d: %d regions of %d bytes, %+v", limit, len(regions), n, a.Stats())
			}
			freeAll(t, append(regions, alloc(t, a, 0)))
		}
	}
}

func TestFreedRegionsLeaveNoGapsUnderASmallLimit(t *testing.T) {
	a := newAllocator(t, mib)
	check(t, alloc(t, a, mib).Free()) // so that there is one slab
	// A cache would keep the first to be freed, and these lie all over the slab.
	var rest []Local
	for i, r := range exhaust(t, a, pageSize) {
		if i%24 == 0 {
			check(t, r.Free())
		} else {
			rest = append(rest, r)
		}
	}
	freeAll(t, rest)
	regions := exhaust(t, a, 64*kib)
	defer freeAll(t, regions)
	wantEqual(t, "regions of 64 KiB", len(regions), 16)
}

func TestConcurrentAllocsWithinTheLimitSucceed(t *testing.T) {
	for range 50 {
		a := newAllocator(t, 64*kib)
		var regions [16]Local
		var errs [16]error
		var wg sync.WaitGroup
		for i := range regions {
			wg.Go(func() { regions[i], errs[i] = a.Alloc(4096) })
		}
		wg.Wait()
		wantEqual(t, "errors", errs, [16]error{})
		freeAll(t, regions[:])
	}
}

func TestSlabsStayCloseToWhatIsUsed(t *testing.T) {
	a := newAllocator(t, 0)
	var regions []Local
	for range 1000 {
		regions = append(regions, alloc(t, a, 128*kib))
		if used, slabs := int64(len(regions))*128*kib, a.Stats().SlabBytes; slabs > used*9/8 {
			t.Fatalf("%d bytes of slabs for %d", slabs, used)
		}
	}
	freeAll(t, regions)
}

func TestBulkAllocationsFillHugePagesOnlyWhereMemoryIsPlentiful(t *testing.T) {
	for _, c := range []struct{ limit, size, slab int }{
		{plentiful, minBulk - pageSize, minBulk - pageSize},
		{plentiful, minBulk, hugePage},
		{plentiful, mib, hugePage},
		{plentiful, 700 * kib, 2100 * kib},
		{plentiful, 3 * mib, 3 * mib},
		{plentiful - 1, mib, mib},
	} {
		if pinnableMemory() < plentiful {
			c.slab = c.size
		}
		a := newAllocator(t, int64(c.limit))
		for range 3 { // the idle slab is used again
			r := alloc(t, a, c.size)
			wantEqual(t, "SlabBytes", a.Stats().SlabBytes, int64(c.slab))
			wantEqual(t, "aligned", c.slab < hugePage || address(r.Bytes())%hugePage == 0, true)
			check(t, r.Free())
		}
	}
}

func TestSmallAllocationDoesNotKeepAHugeSlab(t *testing.T) {
	a := newAllocator(t, 0)
	check(t, alloc(t, a, 64*mib).Free())
	defer alloc(t, a, 64).Free()
	a.sweep()
	a.sweep()
	wantEqual(t, "SlabBytes", a.Stats().SlabBytes, minGrowth)
}

func TestIdleSlabsAreReturnedAndTheTimerStops(t *testing.T) {
	a := newAllocator(t, 0)
	var stale [][]byte
	for _, n := range sizes {
		r := alloc(t, a, n)
		stale = append(stale, r.Bytes())
		fill(r.Bytes(), 1)
		check(t, r.Free())
	}
	eventually(t, "the slabs are returned", func() bool { return a.Stats() == Stats{} })
	a.sweeping.Lock()
	defer a.sweeping.Unlock()
	wantEqual(t, "a further sweep", a.sweepDue.Load(), false)
	for _, buf := range stale {
		wantEqual(t, "pages returned", filledWith(buf, 0), true)
	}
}

func TestCachesSurviveCollections(t *testing.T) {
	a := newAllocator(t, 4096)
	setCaching(a, true)
	for range 3 {
		check(t, alloc(t, a, 4096).Free())
		runtime.GC()
		runtime.GC()
	}
}

func TestClose(t *testing.T) {
	a := newAllocator(t, 0)
	kept := alloc(t, a, 100)
	fill(kept.Bytes(), 7)
	check(t, alloc(t, a, mib).Free())
	check(t, a.Close())
	check(t, a.Close())
	wantEqual(t, "stats", a.Stats(), Stats{Regions: 1, SlabBytes: minGrowth})
	wantEqual(t, "bytes", string(kept.Bytes()), strings.Repeat("\x07", 100))
	_, err := a.Alloc(1)
	wantErr(t, err, net.ErrClosed)
	_, err = a.Register(make([]byte, 1))
	wantErr(t, err, net.ErrClosed)
	check(t, kept.Free())
	wantEqual(t, "stats", a.Stats(), Stats{})
}

func TestLaterAllocatorsReuseAddresses(t *testing.T) {
	seen := map[uint64]bool{}
	for range 50 {
		a := newAllocator(t, 0)
		r := alloc(t, a, 3*mib)
		stale := r.Bytes()
		wantEqual(t, "first byte", stale[0], 0)
		seen[r.Addr()] = true
		check(t, r.Free())
		check(t, a.Close())
		stale[0] = 1
	}
	wantEqual(t, "distinct addresses", len(seen), 1)
}

func TestLargeSlabsAskForHugePages(t *testing.T) {
	r := alloc(t, newAllocator(t, 0), 5*mib)
	defer r.Free()
	wantEqual(t, "offset in a huge page", r.Addr()%hugePage, 0)
	smaps, err := os.ReadFile("/proc/self/smaps")
	check(t, err)
	_, entry, found := strings.Cut(string(smaps), "-"+strconv.FormatUint(r.Addr()+4*mib, 16)+" ")
	_, entry, _ = strings.Cut(entry, "VmFlags:")
	flags, _, _ := strings.Cut(entry, "\n")
	_, err = os.Stat("/sys/kernel/mm/transparent_hugepage")
	wantEqual(t, "advice", found && strings.Contains(flags, " hg"), err == nil)
}

func TestAdoptAndLeaks(t *testing.T) {
	a := newAllocator(t, 0)
	a.Trace()
	internal, err := a.AllocInternal(33)
	check(t, err)
	wantEqual(t, "regions", a.Stats().Regions+len(a.Leaks()), 0)
	internal.Adopt()
	internal.Adopt()
	regions := []Local{internal, alloc(t, a, 5000), register(t, a, make([]byte, 9))}
	leaks := a.Leaks()
	wantEqual(t, "regions and leaks", [2]int{a.Stats().Regions, len(leaks)}, [2]int{3, 3})
	for i, leak := range leaks {
		if !strings.HasPrefix(leak, "region of "+strconv.Itoa(regions[i].Len())+" bytes") ||
			!strings.Contains(leak, "TestAdoptAndLeaks") || !strings.Contains(leak, "allocator_test.go:") ||
			strings.Contains(leak, "Allocator)") {
			t.Errorf("leak %d: %s", i, leak)
		}
	}
	freeAll(t, regions)
	internal.Adopt()
	wantEqual(t, "regions", a.Stats().Regions+len(a.Leaks()), 0)
}

func TestCgroupLimit(t *testing.T) {
	for want, files := range map[int64]map[string]string{
		maxLimit: {"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"},
		100:      {"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/memory.max": "200\n", "sys/fs/cgroup/a/memory.max": "100\n"},
		300:      {"proc/self/cgroup": "0::/../hidden\n", "sys/fs/cgroup/memory.max": "300\n"},
		400:      {"proc/self/cgroup": "5:cpu:/c\n4:io,memory:/d\n", "sys/fs/cgroup/c/memory.max": "1", "sys/fs/cgroup/memory/d/memory.limit_in_bytes": "400\n"},
	} {
		root := fstest.MapFS{}
		for name, text := range files {
			root[name] = &fstest.MapFile{Data: []byte(text)}
		}
		wantEqual(t, "limit", cgroupLimit(root), want)
	}
}
