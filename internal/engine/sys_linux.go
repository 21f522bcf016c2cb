package engine

import "golang.org/x/sys/unix"

func duplicate(fd int) (int, error) { return unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0) }

// yieldThread offers the core to another thread, which may be the very peer
// that a spinner is waiting for.
func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
