package engine

import (
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// newGate returns an empty epoll set.
func newGate() (*os.File, error) {
	gate, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, err
	}
	if err = unix.SetNonblock(gate, true); err != nil {
		_ = unix.Close(gate)
		return nil, err
	}
	return os.NewFile(uintptr(gate), "completion channel"), nil
}

// setGate makes the gate readable whenever fd is, or never. It adds and removes fd,
// as a mere change of its events wakes nobody if it is still on the ready list.
func setGate(gate uintptr, fd int, open bool) error {
	op := unix.EPOLL_CTL_DEL
	if open {
		op = unix.EPOLL_CTL_ADD
	}
	return unix.EpollCtl(int(gate), op, fd, &unix.EpollEvent{Events: unix.EPOLLIN})
}

// waitReadable does not tell the scheduler that it blocks. The signal with which
// the runtime preempts a goroutine ends it early, and that counts as an event.
func waitReadable(fd int, timeout time.Duration) bool {
	watched, limit := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}, unix.NsecToTimespec(int64(timeout))
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&watched)), 1, uintptr(unsafe.Pointer(&limit)), 0, 0, 0)
	return n != 0 && (errno == 0 || errno == unix.EINTR)
}

// yieldThread offers the core to another thread, which may be the very peer
// that a spinner is waiting for.
func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
