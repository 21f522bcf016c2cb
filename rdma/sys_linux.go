package rdma

import (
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

// lockedMemoryLimit returns RLIMIT_MEMLOCK in bytes.
func lockedMemoryLimit() (limit uint64, limited bool) {
	var l unix.Rlimit
	err := unix.Getrlimit(unix.RLIMIT_MEMLOCK, &l)
	return l.Cur, err == nil && l.Cur != unix.RLIM_INFINITY
}
