package main

import (
	"testing"

	"golang.org/x/sys/unix"
)

func TestSharedPagesCountAfterLeavingTheResidentSet(t *testing.T) {
	_, before := footprint()
	pages, err := unix.Mmap(-1, 0, 4*mib, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_ANON)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(pages) }()
	clear(pages[:2*mib])
	if err := unix.Madvise(pages, unix.MADV_DONTNEED); err != nil {
		t.Fatal(err)
	}
	if _, after := footprint(); after-before != 2*mib {
		t.Errorf("shared memory grew by %d; want 2 MiB", after-before)
	}
}
