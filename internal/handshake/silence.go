package handshake

import (
	"context"
	"fmt"
	"net"
	"os"
	"sync"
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

// watch calls giveUp once nothing has moved for limit, or after maxTimeouts times that.
// It counts only the looks that it took, so a process that was stopped does not blame its peer.
func (m *meter) watch(limit time.Duration, giveUp context.CancelCauseFunc) (stop func()) {
	var (
		mu           sync.Mutex
		timer        *time.Timer
		last         uint64
		looks, quiet int
	)
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(limit/looksPerTimeout, func() {
		now, known := m.traffic()
		mu.Lock()
		defer mu.Unlock()
		if looks, quiet = looks+1, quiet+1; now != last || !known {
			last, quiet = now, 0
		}
		switch {
		case timer == nil:
		case quiet == looksPerTimeout:
			giveUp(errTimeout("the peer was silent for %v in the handshake", limit))
		case looks == maxTimeouts*looksPerTimeout:
			giveUp(errTimeout("the peer did not finish the handshake within %v", maxTimeouts*limit))
		default:
			timer.Reset(limit / looksPerTimeout)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		timer.Stop()
		timer = nil
	}
}

func errTimeout(format string, after time.Duration) error {
	return fmt.Errorf(format+": is it a Verbena program, with TLS at both ends or neither? (%w)", after, os.ErrDeadlineExceeded)
}
