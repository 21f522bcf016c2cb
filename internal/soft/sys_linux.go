package soft

import (
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// signal is an eventfd.
type signal int

func newSignal() (signal, error) {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	return signal(fd), os.NewSyscallError("eventfd", err)
}

func (s signal) raise() { _, _ = unix.Write(int(s), bytesOf(new(uint64(1)))) } // its count cannot fill

func (s signal) clear() { _, _ = unix.Read(int(s), make([]byte, 8)) } // it fails if it is clear

func (s signal) Close() error { return os.NewSyscallError("close", unix.Close(int(s))) }

// sameUser reports whether the process at the other end of c is this user's.
func sameUser(c *net.UnixConn) (same bool) {
	if raw, err := c.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { // a failure leaves it false
			cred, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
			same = err == nil && int(cred.Uid) == os.Geteuid()
		})
	}
	return same
}
