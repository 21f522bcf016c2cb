package mem

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// writable reports whether all of buf may be written, and gives an error if not
// all of it may be read. It asks the kernel, so no page is touched.
func writable(buf []byte) (bool, error) {
	maps, err := os.Open("/proc/self/maps")
	if err != nil {
		return probeWrite(address(buf)) && probeWrite(address(buf[len(buf)-1:])), nil
	}
	defer maps.Close()
	start := uint64(address(buf))
	return writableIn(maps, extent{start, start + uint64(len(buf))})
}

// writableIn looks e up in a list of mappings, which is sorted by address.
func writableIn(maps io.Reader, e extent) (bool, error) {
	canWrite := true
	lines := bufio.NewScanner(maps)
	for lines.Scan() {
		from, rest, _ := strings.Cut(lines.Text(), "-")
		to, rights, _ := strings.Cut(rest, " ")
		start, _ := strconv.ParseUint(from, 16, 64)
		end, _ := strconv.ParseUint(to, 16, 64)
		if end <= e.start {
			continue
		}
		if start > e.start || !strings.HasPrefix(rights, "r") {
			break
		}
		canWrite = canWrite && strings.HasPrefix(rights, "rw")
		if e.start = end; e.start >= e.end {
			return canWrite, nil
		}
	}
	if err := lines.Err(); err != nil {
		return false, fmt.Errorf("mr: reading the process's mappings: %w", err)
	}
	return false, fmt.Errorf("%w: the memory at %#x is not mapped for reading; map it with PROT_READ", ErrAccess, e.start)
}

// probeWrite serves where /proc is not mounted. The kernel atomically adds 0 to
// the word at addr, and reports a fault where this process would have crashed.
func probeWrite(addr uintptr) bool {
	const wakeOpPrivate, addZero = 5 | 128, 1 << 28
	word := addr &^ 3
	_, _, errno := unix.Syscall6(unix.SYS_FUTEX, word, wakeOpPrivate, 0, 0, word, addZero)
	return errno != unix.EFAULT
}
