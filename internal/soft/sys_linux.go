package soft

import (
	"errors"
	"fmt"
	"net"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// None of the calls on the data path can block, so they bypass the scheduler.

// signal is an eventfd.
type signal struct{ fd int }

func newSignal() (signal, error) {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	return signal{fd}, os.NewSyscallError("eventfd", err)
}

// transfer can fail only if there is nothing to clear.
func (s signal) transfer(call uintptr) {
	count := uint64(1)
	_, _, _ = unix.RawSyscall(call, uintptr(s.fd), uintptr(unsafe.Pointer(&count)), unsafe.Sizeof(count))
}

func (s signal) raise() { s.transfer(unix.SYS_WRITE) }

func (s signal) clear() { s.transfer(unix.SYS_READ) }

func (s signal) close() error { return closeFD(s.fd) }

func closeFD(fd int) error { return os.NewSyscallError("close", unix.Close(fd)) }

const maxFired = 64

type epoll struct {
	fd     int
	events [maxFired]unix.EpollEvent
	fired  [maxFired]firing
}

func newEpoll(s signal) (*epoll, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	e := &epoll{fd: fd}
	// Go's netpoller takes only descriptors that are marked non-blocking.
	if err := errors.Join(unix.SetNonblock(fd, true), e.control(unix.EPOLL_CTL_ADD, s.fd, unix.EPOLLIN, signalID)); err != nil {
		return nil, errors.Join(err, e.close())
	}
	return e, nil
}

func (e *epoll) control(op, fd int, events uint32, id int32) error {
	return os.NewSyscallError("epoll_ctl", unix.EpollCtl(e.fd, op, fd, &unix.EpollEvent{Events: events, Fd: id}))
}

// ready returns what has fired, and whether there may be more.
func (e *epoll) ready() (fired []firing, more bool) {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(e.fd), uintptr(unsafe.Pointer(&e.events)), maxFired, 0, 0, 0)
	if errno != 0 {
		return nil, true
	}
	for i, ev := range e.events[:n] {
		e.fired[i] = firing{ev.Fd, ev.Events&(unix.EPOLLRDHUP|unix.EPOLLHUP|unix.EPOLLERR) != 0}
	}
	return e.fired[:n], n == maxFired
}

func (e *epoll) close() error { return closeFD(e.fd) }

func iovec(b []byte) unix.Iovec {
	v := unix.Iovec{Base: unsafe.SliceData(b)}
	v.SetLen(len(b))
	return v
}

// exchange is sendto or recvfrom.
func exchange(call uintptr, fd int, b []byte) (int, syscall.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(b))), uintptr(len(b)),
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return max(int(n), 0), errno
}

// exchangeVector is sendmsg or recvmsg.
func exchangeVector(call uintptr, fd int, pieces [][]byte) (int, syscall.Errno) {
	var vector [maxPieces]unix.Iovec
	for i, b := range pieces {
		vector[i] = iovec(b)
	}
	msg := unix.Msghdr{Iov: &vector[0]}
	msg.SetIovlen(len(pieces))
	n, _, errno := unix.RawSyscall(call, uintptr(fd), uintptr(unsafe.Pointer(&msg)), unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
	return max(int(n), 0), errno
}

func wouldBlock(errno syscall.Errno) bool { return errno == unix.EAGAIN || errno == unix.EINTR }

func withFD(c syscall.Conn, use func(fd int) error) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	var useErr error
	err = raw.Control(func(fd uintptr) { useErr = use(int(fd)) })
	return errors.Join(err, useErr)
}

// takeOver closes c and returns its socket, which Go's netpoller no longer watches.
func takeOver(c interface {
	syscall.Conn
	net.Conn
},
) (int, error) {
	var dup int
	err := withFD(c, func(fd int) (err error) {
		dup, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
		return os.NewSyscallError("dup", err)
	})
	_ = c.Close() // the copy keeps the socket open
	if err != nil {
		return 0, fmt.Errorf("taking over the link's socket: %w", err)
	}
	return dup, nil
}

// sameUser returns the process at the other end of c, if it is this user's.
func sameUser(c *net.UnixConn) (pid int, err error) {
	err = withFD(c, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return os.NewSyscallError("getsockopt", err)
		}
		if uid := os.Geteuid(); int(cred.Uid) != uid {
			return fmt.Errorf("the peer runs as user %d and this process as %d: %w", cred.Uid, uid, os.ErrPermission)
		}
		pid = int(cred.Pid)
		return nil
	})
	return pid, err
}

// readProcess reads a process's proof and then n bytes at addr, in one call, so
// that both come from the same address space. It returns how many bytes came.
func readProcess(pid int, proof *[8]byte, proofAddr uint64, dst []span, addr uint64, n uint32) int {
	local := [1 + maxSGE]unix.Iovec{iovec(proof[:])}
	for i, s := range dst {
		local[1+i] = iovec(s.bytes)
	}
	remote := [...]unix.RemoteIovec{{Base: uintptr(proofAddr), Len: len(proof)}, {Base: uintptr(addr), Len: int(n)}}
	// This one may wait for a page fault, so the scheduler is told.
	got, _, errno := unix.Syscall6(unix.SYS_PROCESS_VM_READV, uintptr(pid),
		uintptr(unsafe.Pointer(&local)), uintptr(1+len(dst)), uintptr(unsafe.Pointer(&remote)), uintptr(len(remote)), 0)
	if errno != 0 {
		return 0
	}
	return int(got)
}
