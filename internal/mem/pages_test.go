//go:build linux

package mem

import (
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
)

// thin frees all but one region in every n, and gives those.
func thin(t *testing.T, regions []Local, n int) (kept []Local) {
	for i, r := range regions {
		if i%n == 0 {
			fill(r.Bytes(), 7)
			kept = append(kept, r)
		} else {
			check(t, r.Free())
		}
	}
	t.Cleanup(func() {
		for _, r := range kept {
			wantEqual(t, "bytes intact", filledWith(r.Bytes(), 7), true)
			check(t, r.Free())
		}
	})
	return kept
}

func allocTouched(t *testing.T, a *Allocator, count, n int) (regions []Local) {
	for range count {
		r := alloc(t, a, n)
		fill(r.Bytes(), 1)
		regions = append(regions, r)
	}
	return regions
}

// mappingsOf calls visit with each line of smaps about a's slabs.
func mappingsOf(t *testing.T, a *Allocator, visit func(line string)) {
	smaps, err := os.ReadFile("/proc/self/smaps")
	check(t, err)
	a.heap.mu.Lock()
	defer a.heap.mu.Unlock()
	ours := false
	for line := range strings.Lines(string(smaps)) {
		if from, to, ok := strings.Cut(strings.Fields(line)[0], "-"); ok {
			start, _ := strconv.ParseUint(from, 16, 64)
			end, _ := strconv.ParseUint(to, 16, 64)
			ours = false
			for _, sl := range a.heap.slabs {
				ours = ours || sl.extent().overlaps(extent{start, end})
			}
		} else if ours {
			visit(line)
		}
	}
}

// asksForHugePages also means that khugepaged would fill in what is missing of one.
func asksForHugePages(t *testing.T, a *Allocator) (asks bool) {
	mappingsOf(t, a, func(line string) { asks = asks || strings.HasPrefix(line, "VmFlags:") && strings.Contains(line, " hg") })
	return asks
}

func resident(t failer, a *Allocator) (n int64) {
	a.heap.mu.Lock()
	defer a.heap.mu.Unlock()
	for _, sl := range a.heap.slabs {
		pages := make([]byte, (len(sl.data)+systemPage-1)/systemPage)
		if _, _, errno := unix.Syscall(unix.SYS_MINCORE, address(sl.data), uintptr(len(sl.data)), address(pages)); errno != 0 {
			check(t, errno)
		}
		for _, p := range pages {
			n += int64(p&1) * int64(systemPage)
		}
	}
	return n
}

func wantAtMost(t failer, what string, got, most int64) {
	t.Helper()
	if got > most {
		t.Fatalf("%s is %d, want at most %d", what, got, most)
	}
}

func sweepTwice(a *Allocator) {
	a.sweep()
	a.sweep()
}

func TestFreePagesAreReturnedAndTheTimerStops(t *testing.T) {
	a := newAllocator(t, 0)
	kept := thin(t, allocTouched(t, a, 16*kib, 4096), 250)
	most := int64(len(kept)*systemPage + minGrowth)
	eventually(t, "the pages are returned", func() bool { return a.Stats().SlabBytes <= most })
	wantAtMost(t, "resident", resident(t, a), most)
	wantEqual(t, "huge pages are asked for", asksForHugePages(t, a), false)
	sweepTwice(a)
	wantEqual(t, "a further sweep", a.sweepDue.Load(), false)

	// They count again as they are used.
	again := allocTouched(t, a, 4*kib, 4096)
	defer freeAll(t, again)
	wantAtMost(t, "resident", resident(t, a), a.Stats().SlabBytes)
	wantAtMost(t, "SlabBytes", a.Stats().SlabBytes, most+16*mib+16*mib/growthFraction)
}

func TestFreePagesGoBackToTheBudgetAtOnce(t *testing.T) {
	const limit = 16 * mib
	for _, pinned := range []bool{false, true} {
		a := newAllocator(t, limit)
		kept := thin(t, exhaust(t, a, kib), 100*systemPage/pageSize)
		if pinned {
			d := newLockingDomain(t, unlimited)
			for _, r := range kept {
				mustPin(t, r, d)
			}
		}
		large := exhaust(t, a, mib)
		wantEqual(t, "regions of 1 MiB", len(large), (limit-len(kept)*systemPage)/mib)
		for _, r := range large {
			fill(r.Bytes(), 1)
		}
		small := exhaust(t, a, 4096)
		wantAtMost(t, "resident", resident(t, a), limit)
		wantEqual(t, "SlabBytes", a.Stats().SlabBytes, limit)
		freeAll(t, append(large, small...))
	}
}

// The run that fits best has been returned, and the other lies under a key in use.
func TestPinnedFreePagesAreUsedAtTheLimit(t *testing.T) {
	unit := 16 * systemPage
	a, d := newAllocator(t, int64(8*unit)), newLockingDomain(t, unlimited)
	first := allocTouched(t, a, 1, 4*unit)
	freeAll(t, first)
	thin(t, allocTouched(t, a, 2, 2*unit), 2)
	sweepTwice(a)
	rest := exhaust(t, a, 6*unit)
	freeAll(t, rest)
	held := alloc(t, a, 3*unit)
	defer held.Free()
	u := begin(t, held, false)
	defer u.End()
	_, err := u.Key(d)
	check(t, err)
	wantEqual(t, "SlabBytes", a.Stats().SlabBytes, int64(8*unit))
	check(t, alloc(t, a, 2*unit).Free())
}

func TestBulkAllocationsKeepAFewHugePagesWhole(t *testing.T) {
	a := newAllocator(t, plentiful)
	a.once.Do(a.setUp)
	a.heap.roomy = true
	regions := allocTouched(t, a, 1, minBulk)
	sweepTwice(a)
	wantEqual(t, "SlabBytes", a.Stats().SlabBytes, hugePage)

	kept := thin(t, append(regions, allocTouched(t, a, 127, minBulk)...), 8)
	sweepTwice(a)
	wantAtMost(t, "resident", resident(t, a), int64(len(kept)*minBulk+minBulkSlack))
}

func TestAReturnedHugePageCountsWholeOrNotAtAll(t *testing.T) {
	for _, room := range []int{mib, 4 * mib} {
		a := newAllocator(t, 8*mib)
		check(t, alloc(t, a, 8*mib).Free())
		first := allocTouched(t, a, 1, 2*mib)
		a.heap.makeRoom(6 * mib)
		wantEqual(t, "SlabBytes", a.Stats().SlabBytes, 2*mib)
		a.heap.mu.Lock()
		a.heap.limit = 2*mib + room
		a.heap.mu.Unlock()
		second := allocTouched(t, a, 1, minBulk)
		wantAtMost(t, "resident", resident(t, a), a.Stats().SlabBytes)
		wantAtMost(t, "SlabBytes", a.Stats().SlabBytes, int64(2*mib+room))
		wantEqual(t, "counted whole", a.Stats().SlabBytes == 4*mib, room > hugePage)
		freeAll(t, append(first, second...))
	}
}
