//go:build linux

package mem

import (
	"runtime"
	"testing"
	"weak"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/rdma"
)

// newLockingDomain has even soft0 treated as a kernel device under that limit.
func newLockingDomain(t testing.TB, limit int) *Domain {
	d := newDomain(t)
	d.locks, d.limit = true, func() int { return limit }
	return d
}

func pinnedIn(d *Domain) (n int64) {
	for _, p := range d.pins.snapshot() {
		n += int64(p.pinnedSize())
	}
	return n
}

// holdKey takes the short way if it can, as a request does.
func holdKey(t *testing.T, r Local, d *Domain) *Use {
	t.Helper()
	u := new(Use)
	t.Cleanup(u.End)
	check(t, u.BeginIn(&r, true, d))
	_, err := u.Key(d)
	check(t, err)
	return u
}

func TestPinInPiecesOnlyWhereLockedMemoryIsScarce(t *testing.T) {
	const limit = 8 * mib
	a, piece := newAllocator(t, 0), pieceUnder(limit)
	for _, r := range []Local{alloc(t, a, 16*mib), register(t, a, mmap(t, 16*mib, unix.PROT_READ|unix.PROT_WRITE))} {
		d := newLockingDomain(t, limit)
		first := holdKey(t, slice(t, r, 100, 100), d)
		wantEqual(t, "pinned", pinnedIn(d), int64(piece))
		wantEqual(t, "extended within the key", first.Extend(new(slice(t, r, 200, piece-200))), true)
		wantEqual(t, "extended beyond the key", first.Extend(new(slice(t, r, piece, 1))), false)
		var u Use
		straddling := slice(t, r, piece-1, 2)
		check(t, u.BeginIn(&straddling, true, d))
		wantEqual(t, "BeginIn found a key that is too short", u.pin != nil, false)
		u.End()

		// The wider pin replaces the first, which lasts as long as its Use.
		holdKey(t, straddling, d).End()
		wantEqual(t, "pinned", pinnedIn(d), int64(3*piece))
		first.End()
		eventually(t, "the first is closed", func() bool { return pinnedIn(d) == int64(2*piece) })
		check(t, u.BeginIn(&straddling, true, d))
		wantEqual(t, "BeginIn found the key", u.pin != nil, true)
		u.End()

		_, err := tryPin(r, d)
		wantErr(t, err, ErrNoMemory, "8192 KiB", "ulimit -l")
		wantEqual(t, "pinned after a hopeless attempt", pinnedIn(d), int64(2*piece))

		plenty := newLockingDomain(t, unlimited)
		holdKey(t, straddling, plenty).End()
		wantEqual(t, "pinned", pinnedIn(plenty), 16*mib)
		check(t, r.Free())
		check(t, r.Settle(t.Context()))
		check(t, d.Close())
		check(t, plenty.Close())
	}
}

func TestPinWholeWhatFitsWithRoomToSpare(t *testing.T) {
	a, d := newAllocator(t, 0), newLockingDomain(t, 8*mib)
	r := alloc(t, a, 4*mib)
	defer r.Free()
	for off := 0; off < 3*mib; off += 100 * kib {
		holdKey(t, slice(t, r, off, mib), d).End()
	}
	wantEqual(t, "registrations", registrationsIn(d), 1)
}

func TestPinnedPagesAreReturnedOnlyOnceUnpinned(t *testing.T) {
	a, l := newAllocator(t, mib), newLoopback(t)
	l.d.locks = true
	check(t, alloc(t, a, mib).Free()) // so that there is one slab
	kept := thin(t, allocTouched(t, a, mib/systemPage, systemPage), mib)[0]
	mustPin(t, kept, l.d)
	u := holdKey(t, kept, l.d)
	sweepTwice(a)
	sweepTwice(a)
	wantEqual(t, "resident under a key in use", resident(t, a), mib)

	// A slab that is never without a request comes free too.
	next := holdKey(t, kept, l.d)
	u.End()
	eventually(t, "the pages are returned", func() bool {
		a.sweep()
		return a.Stats().SlabBytes <= 2*minPiece
	})
	wantAtMost(t, "resident", resident(t, a), 2*minPiece)
	next.End()

	// The device and the process agree on the pages that come back.
	src := register(t, a, make([]byte, systemPage))
	defer src.Free()
	fill(src.Bytes(), 9)
	lent, err := l.d.Register(src.Bytes(), rdma.RemoteRead)
	check(t, err)
	defer lent.Close()
	var regions []Local
	for range mib/systemPage - 1 {
		dst := alloc(t, a, systemPage)
		wantEqual(t, "status", l.read(dst, src, lent.RemoteKey()), rdma.Success)
		wantEqual(t, "the bytes arrived", filledWith(dst.Bytes(), 9), true)
		regions = append(regions, dst)
	}
	wantAtMost(t, "registrations", int64(registrationsIn(l.d)), mib/minPiece+1)
	freeAll(t, regions)
}

func TestPinAdmitsConnectionsToHalfOfTheLimit(t *testing.T) {
	d := newLockingDomain(t, 64*mib)
	first, err := d.Admit(32 * mib)
	check(t, err)
	refused, err := d.Admit(1)
	wantErr(t, err, ErrNoMemory, "another connection", "ulimit -l")
	refused.End()
	first.End()
	first.End()
	wantEqual(t, "claimed", connectionBytes.Load(), 0)
}

func TestDomainKeepsNoBlocksThatTheHeapHasDropped(t *testing.T) {
	a, d := newAllocator(t, 0), newDomain(t)
	setCaching(a, false)
	defer alloc(t, a, 64).Free()
	r := alloc(t, a, 64)
	mustPin(t, r, d)
	holdKey(t, r, d).End()
	block := weak.Make(r.b)
	freeAll(t, []Local{r, alloc(t, a, mib)})
	sweepTwice(a)
	runtime.GC()
	wantEqual(t, "collected", block.Value() == nil, true)
}

func TestPinOfScatteredPagesFitsWhereThePoolDoesNot(t *testing.T) {
	const limit, pages, size = plentiful, 400, 32 * kib
	d := newLockingDomain(t, limit)
	pool := register(t, newAllocator(t, 0), mmap(t, pages*mib, unix.PROT_READ|unix.PROT_WRITE))
	defer pool.Free()
	for i := range pages {
		u := begin(t, slice(t, pool, i*mib, size), true)
		defer u.End()
		_, err := u.MR(d)
		check(t, err)
	}
	if n := pinnedIn(d); n > limit {
		t.Fatalf("%d KiB of pages pin %d MiB, under a limit of %d", pages*size/kib, n/mib, limit/mib)
	}
}
