package mem

import (
	"fmt"
	"os"
	"sort"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/guard"
)

// writable reports whether all of buf may be written, and gives an error if not
// all of it may be read. It tries one byte of each mapping that buf lies in, and
// the last, since /proc/self/maps takes as long as the process has mappings.
func writable(buf []byte) (bool, error) {
	size := uintptr(os.Getpagesize())
	start := address(buf)
	page, last := start&^(size-1), (start+uintptr(len(buf))-1)&^(size-1)
	// MS_ASYNC does nothing but look for holes.
	if _, _, errno := unix.Syscall(unix.SYS_MSYNC, page, last+size-page, unix.MS_ASYNC); errno == unix.ENOMEM {
		return false, fmt.Errorf("%w: not all of the %d bytes at %#x are mapped; register memory before unmapping it", ErrAccess, len(buf), start)
	}
	for all := true; ; page = endOfMapping(page, last, size) {
		at := max(page, start) - start
		canRead, canWrite := rights(buf[at:at+1], page)
		if !canRead {
			return false, fmt.Errorf("%w: the memory at %#x is not mapped for reading; map it with PROT_READ", ErrAccess, start+at)
		}
		if all = all && canWrite; page == last {
			return all, nil
		}
	}
}

// endOfMapping returns where the mapping that holds page ends, or last if that
// comes first. Every page up to and including last must be mapped.
//
// It asks to grow pages in place. That cannot succeed, as the next one is taken,
// and the error is EFAULT if they belong to more than one mapping.
func endOfMapping(page, last, size uintptr) uintptr {
	spansSeveral := func(n uintptr) bool {
		_, _, errno := unix.Syscall6(unix.SYS_MREMAP, page, n, n+size, 0, 0, 0)
		return errno == unix.EFAULT
	}
	// A device's mapping gives EFAULT for any length.
	if !spansSeveral(last-page) || spansSeveral(size) {
		return last
	}
	pages := sort.Search(int((last-page)/size), func(i int) bool { return spansSeveral(uintptr(i+1) * size) })
	return page + uintptr(max(pages, 1))*size
}

// rights gives those of b, a byte of page.
func rights(b []byte, page uintptr) (canRead, canWrite bool) {
	switch {
	case probeWrite(address(b)):
		return true, true
	case guard.Reaches(b):
		return true, false
	default: // it may lie past the end of a file that has yet to grow
		return !forbids(page, unix.MADV_POPULATE_READ), !forbids(page, unix.MADV_POPULATE_WRITE)
	}
}

// forbids reports whether page's protection rules out the advice. Before 5.14
// the kernel cannot tell, and a request finds out instead.
func forbids(page uintptr, advice uintptr) bool {
	_, _, unknown := unix.Syscall(unix.SYS_MADVISE, page, 0, advice)
	_, _, errno := unix.Syscall(unix.SYS_MADVISE, page, 1, advice)
	return unknown == 0 && errno == unix.EINVAL
}

// probeWrite has the kernel atomically add 0 to the word at addr. It reports a
// fault where this process would have crashed.
func probeWrite(addr uintptr) bool {
	const wakeOpPrivate, addZero = 5 | 128, 1 << 28
	word := addr &^ 3
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, word, wakeOpPrivate, 0, 0, word, addZero)
	return errno != unix.EFAULT
}
