//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/nofork"
)

// forkKeeper is nil where the kernel copies registered pages for a child. It is set by loadVerbs.
var forkKeeper nofork.Keeper

// initFork turns on the library's protection from fork, if the kernel needs it. See package nofork.
func initFork() error {
	if verbs.isForkInitialized != 0 && cInt(call(verbs.isForkInitialized)) == forkUnneeded {
		return nil
	}
	// Without a descriptor the library cannot ask the kernel, and there is no undoing this.
	if err := checkSpare(); err != nil {
		return err
	}
	forkKeeper = keepFromChildren
	// Otherwise it fails only if other code in the process has already registered
	// memory, which is no reason to refuse the device.
	return explainShortage(status(call(verbs.forkInit)))
}

// markPages keeps a range from children, and returns the pages that this took. The
// library assumes small ones, but the kernel will not split a page of hugetlbfs. It comes
// before the library's own attempt, since a failure there spoils its counts of references.
func markPages(start, n uintptr) (from, size uintptr, huge bool, errno syscall.Errno) {
	for i, page := range [...]uintptr{uintptr(os.Getpagesize()), 64 << 10, 2 << 20, 32 << 20, 512 << 20, 1 << 30} {
		from, huge = start&^(page-1), i > 0
		size = (start+n+page-1)&^(page-1) - from
		if _, _, errno = unix.Syscall(unix.SYS_MADVISE, from, size, unix.MADV_DONTFORK); errno != syscall.EINVAL {
			break
		}
	}
	return from, size, huge, errno
}

func keepFromChildren(start, n uintptr) (release func()) {
	from, size, _, errno := markPages(start, n)
	if errno != 0 || cInt(call(verbs.dontFork, from, size)) != 0 {
		return nil
	}
	return func() { call(verbs.doFork, from, size) }
}

// registerKept is register for a kernel that needs protection from fork.
func (p *pd) registerKept(start, n uintptr, access driver.Access) (driver.MR, error) {
	_, _, huge, errno := markPages(start, n)
	switch {
	case errno != 0:
		return nil, fmt.Errorf("before Linux 5.13 registered memory must be kept from child processes, which failed; "+
			"it must all be mapped, and each separate buffer takes two of vm.max_map_count: %w", errno)
	case !huge:
		return p.register(start, n, access)
	}
	release := keepFromChildren(start, n)
	m, err := p.register(start, n, access)
	switch {
	case release == nil:
		return m, err
	case err != nil:
		release()
		return nil, err
	}
	return keptRegion{m, release}, nil
}

// keptRegion is a region on huge pages, which are kept from children whole.
type keptRegion struct {
	driver.MR
	release func()
}

func (r keptRegion) Close() error {
	err := r.MR.Close()
	if err == nil {
		r.release()
	}
	return err
}
