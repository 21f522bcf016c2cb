package handshake

import (
	"net"

	"golang.org/x/sys/unix"
)

// kernelTraffic returns a number that grows as bytes arrive on sock, are read from
// it, or are acknowledged by its peer.
func kernelTraffic(sock *net.TCPConn) (n uint64, known bool) {
	raw, err := sock.SyscallConn()
	if err != nil {
		return 0, false
	}
	_ = raw.Control(func(fd uintptr) {
		info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil {
			return
		}
		unread, err := unix.IoctlGetUint32(int(fd), unix.SIOCINQ)
		// A kernel that keeps no counts has not counted the opening segment either.
		n, known = info.Bytes_acked+2*info.Bytes_received-uint64(unread), err == nil && info.Segs_in > 0
	})
	return n, known
}
