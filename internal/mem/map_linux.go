package mem

import "golang.org/x/sys/unix"

// reserve maps n bytes for good. Pages are found for them when they are touched.
func reserve(n int) ([]byte, error) {
	slack := 0
	if n >= hugePage {
		slack = hugePage
	}
	m, err := unix.Mmap(-1, 0, n+slack, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return nil, err
	}
	if slack > 0 {
		m = m[-address(m)%hugePage:]
	}
	return m[:n:n], nil
}

// adviseHugePages asks for huge pages where the first n bytes fill them, and for
// none beyond. It is only advice, which a kernel without them refuses.
func adviseHugePages(mapping []byte, n int) {
	n -= n % hugePage
	if n > 0 {
		_ = unix.Madvise(mapping[:n], unix.MADV_HUGEPAGE)
	}
	if n < len(mapping) {
		_ = unix.Madvise(mapping[n:], unix.MADV_NOHUGEPAGE)
	}
}

// returnToSystem gives pages to the kernel, after which they read as zero. It
// reports false if the kernel refuses, as under mlockall.
func returnToSystem(pages []byte) bool { return unix.Madvise(pages, unix.MADV_DONTNEED) == nil }

// splitHugePage comes before returning part of one, which the kernel would
// otherwise only unmap, and not free until memory ran short.
func splitHugePage(part []byte) { _ = unix.Madvise(part, unix.MADV_COLD) }
