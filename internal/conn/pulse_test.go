package conn

import (
	"runtime"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
)

// The test is the clock: the watchdog's own first tick is minutes away.
func TestSilentPeerIsLostJustWithinPeerTimeout(t *testing.T) {
	const timeout, period = time.Hour, time.Hour / ticksPerTimeout
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // a tick during another goroutine's poll counts for less
	m := newMock(t, newEnv(t, timeout))
	var silence time.Duration
	for heard := uint64(0); m.conn.Err() == nil && silence <= timeout; time.Sleep(time.Millisecond) {
		m.conn.tick(period, period, 0, new(engine.Gauge))
		if silence += period; m.conn.link.Received() != heard {
			heard, silence = m.conn.link.Received(), 0
		}
	}
	// The peer's last word may have come a whole period before the tick that noted it.
	if silence+period > timeout || silence < timeout*3/4 {
		t.Fatalf("it was lost after %v of silence, with a PeerTimeout of %v", silence, timeout)
	}
	wantLost(t, m.conn, "PeerTimeout")
}
