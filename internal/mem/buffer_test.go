//go:build linux

package mem

import (
	"os"
	"runtime"
	"testing"
	"unsafe"
	"weak"

	"golang.org/x/sys/unix"
)

func TestRegisterSharesTheCallersBytes(t *testing.T) {
	a := newAllocator(t, 4096)
	for _, buf := range [][]byte{make([]byte, mib)[3:9], mmap(t, mib, unix.PROT_READ|unix.PROT_WRITE)} {
		r := register(t, a, buf)
		wantEqual(t, "first byte", &r.Bytes()[0], &buf[0])
		wantEqual(t, "capacity", cap(r.Bytes()), len(buf))
		wantEqual(t, "stats", a.Stats(), Stats{Regions: 1})
		begin(t, r, true).End()
		check(t, r.Free())
		check(t, r.Settle(cancelled()))
	}
	check(t, register(t, a, nil).Free())
}

func TestReadOnlyMemoryIsOnlyASource(t *testing.T) {
	page := os.Getpagesize()
	mixed := mmap(t, 3*page, unix.PROT_READ|unix.PROT_WRITE)
	check(t, unix.Mprotect(mixed[page:2*page], unix.PROT_READ))
	const literal = "in the program's text"
	a := newAllocator(t, 0)
	for _, buf := range [][]byte{mmap(t, page, unix.PROT_READ), mixed, unsafe.Slice(unsafe.StringData(literal), len(literal))} {
		r := register(t, a, buf)
		var u Use
		wantErr(t, u.Begin(r, true), ErrAccess, "read-only")
		wantErr(t, u.BeginLease(r, true, nil), ErrAccess, "read-only")
		check(t, u.Begin(r, false))
		wantEqual(t, "ReadOnly", u.ReadOnly(), true)
		u.End()
		check(t, r.Free())
	}
}

func TestUnreadableMemoryIsRefused(t *testing.T) {
	page := os.Getpagesize()
	buf := mmap(t, 2*page, unix.PROT_READ)
	check(t, unix.Mprotect(buf[page:], unix.PROT_NONE))
	_, err := newAllocator(t, 0).Register(buf)
	wantErr(t, err, ErrAccess, "PROT_READ")
}

func TestProbeWriteChangesNothing(t *testing.T) {
	buf := mmap(t, 16, unix.PROT_READ|unix.PROT_WRITE)
	fill(buf, 0x5a)
	wantEqual(t, "writable", probeWrite(address(buf[5:])), true)
	wantEqual(t, "unchanged", filledWith(buf, 0x5a), true)
	wantEqual(t, "writable", probeWrite(address(mmap(t, 16, unix.PROT_READ))), false)
}

func TestDroppedRegionIsCollected(t *testing.T) {
	buf := make([]byte, mib)
	first := weak.Make(&buf[0])
	register(t, new(Allocator), buf)
	eventually(t, "the buffer is collected", func() bool {
		runtime.GC()
		return first.Value() == nil
	})
}
