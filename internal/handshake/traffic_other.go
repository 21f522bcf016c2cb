//go:build !linux

package handshake

import "net"

func kernelTraffic(*net.TCPConn) (n uint64, known bool) { return 0, false }
