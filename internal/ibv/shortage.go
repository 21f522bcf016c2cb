//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"cmp"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// rdma-core and the dynamic linker take a shortage for the absence of whatever they
// were looking for, and some of that they remember for good. So they are asked only
// while there is enough to spare, and their refusals get a second look.
const (
	spareDescriptors = 4 // listing devices holds three at once
	spareMemory      = 8 << 20
)

// checkSpare returns the present shortage, if there is one.
func checkSpare() error {
	for range spareDescriptors {
		fd, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
		if err != nil {
			return explainShortage(err)
		}
		defer func() { _ = unix.Close(fd) }()
	}
	memory, err := unix.Mmap(-1, 0, spareMemory, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return explainShortage(err)
	}
	return unix.Munmap(memory)
}

// explainShortage adds the cure to a shortage, and gives nil for any other error.
func explainShortage(err error) error {
	if errno, cure := shortageIn(err); errno != 0 {
		return fmt.Errorf("%w; %s", errno, cure)
	}
	return nil
}

// orShortage returns the shortage that may be behind err, and otherwise err.
func orShortage(err error) error {
	if err == nil {
		return nil
	}
	return cmp.Or(explainShortage(err), checkSpare(), err)
}

// linkerShortage returns the shortage behind a failure of dlopen, which has only its text.
func linkerShortage(err error) error {
	for _, s := range shortages {
		if strings.HasSuffix(strings.ToLower(err.Error()), s.errno.Error()) {
			return explainShortage(s.errno)
		}
	}
	return checkSpare()
}
