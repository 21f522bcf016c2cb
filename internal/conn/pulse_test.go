package conn

import (
	"errors"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// These tests are the clock: the watchdog's own first tick is over a minute away.
const (
	longTimeout   = time.Hour
	longestPeriod = longTimeout / ticksPerTimeout
)

// newClockedMock runs on one processor, because a tick during another goroutine's poll counts for less.
func newClockedMock(t *testing.T) *mock {
	before := runtime.GOMAXPROCS(1)
	t.Cleanup(func() { runtime.GOMAXPROCS(before) })
	return newMock(t, newEnv(t, longTimeout))
}

func TestSilentPeerOutlastsAPauseAndIsLostSoonAfter(t *testing.T) {
	for _, period := range []time.Duration{longestPeriod, longestPeriod/2 + time.Second} {
		m := newClockedMock(t)
		var silence time.Duration
		for heard := uint64(0); m.conn.Err() == nil && silence <= 2*longTimeout; time.Sleep(time.Millisecond) {
			m.conn.tick(period, period, 0)
			if silence += period; m.conn.link.Received() != heard {
				heard, silence = m.conn.link.Received(), 0
			}
		}
		// A pause may begin just before a heartbeat, or just after one that was noted a period late.
		if silence-longTimeout/beatsPerTimeout <= longTimeout || silence+period > longTimeout*5/4 {
			t.Fatalf("it was lost after %v of silence, with a PeerTimeout of %v", silence, longTimeout)
		}
		wantLost(t, m.conn, "PeerTimeout")
	}
}

func TestHeartbeatsAreAtMostAnEighthOfPeerTimeoutApart(t *testing.T) {
	const period = longestPeriod * 3 / 4 // which does not divide the interval
	m := newClockedMock(t)
	check(t, m.conn.SendBytes(patient(t), nil)) // just after a tick, for all that the next one knows
	m.expect(wire.Message)
	for range 3 {
		for range longTimeout / beatsPerTimeout / period {
			m.conn.tick(period, period, 0)
		}
		m.expect(wire.Ping)
	}
}

func TestHeartbeatsGoOnWithoutCredit(t *testing.T) {
	const period = longTimeout / beatsPerTimeout
	m := newClockedMock(t)
	for range 2 * credit.Slots {
		before := m.link.Received()
		m.conn.tick(0, period, 0)
		m.until("a heartbeat", func() bool { return m.link.Received() > before })
	}
	check(t, errors.Join(m.conn.Err(), m.link.Err()))
}

func TestLivePeerCannotPutOffARevocationOrACloseForEver(t *testing.T) {
	waits := map[string]func(*mock, *Lease){
		"revoked lease":  func(_ *mock, l *Lease) { l.Freed() },
		"finish closing": func(m *mock, _ *Lease) { m.conn.beginClose() },
	}
	for why, begin := range waits {
		for heartbeat, want := range map[wire.Kind]time.Duration{wire.Ping: longTimeout, wire.Busy: maxTimeouts * longTimeout} {
			const period = longTimeout / beatsPerTimeout
			m := newClockedMock(t)
			l, _ := lendTo(t, m.conn, alloc(t, m.conn.env, 64, 1), mem.Write)
			m.conn.tick(period, period, 0)
			begin(m, l)
			var given time.Duration
			for ; !isEnding(m.conn) && given < 2*want; given += period {
				before := m.conn.link.Received()
				m.raw(encode(wire.Frame{Kind: heartbeat, Returns: wire.Returns{Slots: uint8(m.owed)}}))
				m.owed = 0
				eventually(t, "the heartbeat arrives", func() bool {
					m.poll()
					m.conn.member.Drain()
					return m.conn.link.Received() > before
				})
				m.conn.tick(period, period, 0)
			}
			if given < want || given > want+4*period {
				t.Fatalf("with frames of kind %d it was given %v, not %v", heartbeat, given, want)
			}
			eventually(t, "the lease ends", func() bool { return isClosed(m.conn.Done()) && isClosed(l.Done()) })
			if !strings.Contains(m.conn.loss.Error(), why) {
				t.Fatalf("it ended with %v, want a loss that mentions %q", m.conn.loss, why)
			}
		}
	}
}

func isEnding(c *Conn) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.state >= ending
}
