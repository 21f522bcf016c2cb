package rdma

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

func duplicate(fd int) (*os.File, error) {
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	return os.NewFile(uintptr(dup), "rdma events"), nil
}

// lockedMemoryLimit describes RLIMIT_MEMLOCK.
func lockedMemoryLimit() string {
	var limit unix.Rlimit
	switch err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit); {
	case err != nil:
		return "unknown"
	case limit.Cur == unix.RLIM_INFINITY:
		return "unlimited"
	}
	return fmt.Sprintf("%d KiB", limit.Cur>>10)
}
