package handshake

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"
)

const (
	// A peer that trickles has this many times the limit on silence.
	maxTimeouts     = 10
	looksPerTimeout = 8
)

// meter is a socket that can tell whether bytes are moving.
type meter struct {
	net.Conn
	read, written atomic.Uint64
}

func (m *meter) Read(p []byte) (int, error) {
	n, err := m.Conn.Read(p)
	m.read.Add(uint64(max(n, 0)))
	return n, err
}

func (m *meter) Write(p []byte) (int, error) {
	n, err := m.Conn.Write(p)
	m.written.Add(uint64(max(n, 0)))
	return n, err
}

// traffic returns a number that changes while bytes move. A wrapper's own handshake,
// as that of TLS, shows only in the kernel; without that, it is not known until it is over.
func (m *meter) traffic() (n uint64, known bool) {
	read := m.read.Load()
	n = read + m.written.Load()
	for layer := range layers(m.Conn) {
		if tcp, ok := layer.(*net.TCPConn); ok {
			if beneath, ok := kernelTraffic(tcp); ok {
				return n + beneath, true
			}
		}
	}
	return n, read > 0 || Plain(m.Conn)
}

// watch returns an error once nothing has moved for limit, or after maxTimeouts times that, unless ctx ends first.
// It counts only the looks that it took, so a process that was stopped does not blame its peer.
func (m *meter) watch(ctx context.Context, limit time.Duration) error {
	last, quiet := uint64(0), 0
	for range maxTimeouts * looksPerTimeout {
		select {
		case <-time.After(limit / looksPerTimeout):
		case <-ctx.Done():
			return nil
		}
		if now, known := m.traffic(); now != last || !known {
			last, quiet = now, 0
		} else if quiet++; quiet == looksPerTimeout {
			return errTimeout("the peer was silent for %v in the handshake", limit)
		}
	}
	return errTimeout("the peer did not finish the handshake within %v", maxTimeouts*limit)
}

func errTimeout(format string, after time.Duration) error {
	return fmt.Errorf(format+": is it a Verbena program, with TLS at both ends or neither? (%w)", after, os.ErrDeadlineExceeded)
}
