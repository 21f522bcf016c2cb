package mem

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
)

func TestEveryMappingOfABufferCounts(t *testing.T) {
	const pages = 9
	page := os.Getpagesize()
	all := mmap(t, (pages+2)*page, unix.PROT_READ|unix.PROT_WRITE)
	check(t, unix.Mprotect(all[:page], unix.PROT_NONE))
	check(t, unix.Mprotect(all[(pages+1)*page:], unix.PROT_NONE))
	// This splits the mapping, and changes no right.
	check(t, unix.Madvise(all[4*page:6*page], unix.MADV_DONTDUMP))
	buf := all[page+5 : (pages+1)*page-5]
	for i := 1; i <= pages; i++ {
		odd := all[i*page:][:page]
		for _, prot := range []int{unix.PROT_NONE, unix.PROT_READ, unix.PROT_READ | unix.PROT_WRITE} {
			check(t, unix.Mprotect(odd, prot))
			canWrite, err := writable(buf)
			if prot == unix.PROT_NONE {
				wantErr(t, err, ErrAccess, "PROT_READ")
				continue
			}
			check(t, err)
			wantEqual(t, fmt.Sprint("writable, with rights ", prot, " on page ", i), canWrite, prot != unix.PROT_READ)
		}
	}
	_, _, errno := unix.Syscall(unix.SYS_MUNMAP, address(all[2*page:]), uintptr(page), 0)
	wantEqual(t, "munmap", errno, 0)
	_, err := writable(buf)
	wantErr(t, err, ErrAccess, "are mapped")
}

func TestMappingMayOutgrowItsFile(t *testing.T) {
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	defer f.Close()
	for _, size := range []int64{0, 1} {
		check(t, f.Truncate(size))
		for _, prot := range []int{unix.PROT_READ, unix.PROT_READ | unix.PROT_WRITE} {
			buf, err := unix.Mmap(int(f.Fd()), 0, mib, prot, unix.MAP_SHARED)
			check(t, err)
			canWrite, err := writable(buf)
			check(t, err)
			wantEqual(t, "writable", canWrite, prot != unix.PROT_READ)
			check(t, unix.Munmap(buf))
		}
	}
}

func BenchmarkRegisterAmongMappings(b *testing.B) {
	page := os.Getpagesize()
	for _, mappings := range []int{2, 10_000} {
		b.Run(fmt.Sprint(mappings), func(b *testing.B) {
			// The newest mapping has the lowest address.
			buf, others := mmap(b, 16*page, unix.PROT_READ|unix.PROT_WRITE), mmap(b, mappings*page, unix.PROT_READ)
			for i := 0; i < mappings; i += 2 {
				check(b, unix.Mprotect(others[i*page:][:page], unix.PROT_NONE))
			}
			a := newAllocator(b, 0)
			for b.Loop() {
				check(b, register(b, a, buf).Free())
			}
		})
	}
}
