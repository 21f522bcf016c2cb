package conn

import (
	"runtime"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func mallocs() uint64 {
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return stats.Mallocs
}

func TestNoticeOfStarvationAllocatesNothing(t *testing.T) {
	fewest := ^uint64(0) // other goroutines may allocate meanwhile
	for range 5 {
		m := newMock(t, newEnv(t, time.Hour))
		var gauge engine.Gauge
		runtime.GC()
		runtime.GC() // the second empties every pool
		before := mallocs()
		m.conn.tick(0, time.Hour/beatsPerTimeout, time.Second, &gauge)
		fewest = min(fewest, mallocs()-before)
		m.until("the notice", func() bool { return len(m.frames) > 0 })
		if f := m.frames[0]; f.Kind != wire.Starved || f.Size != 1000 {
			t.Fatalf("the peer got %+v", f)
		}
	}
	if fewest != 0 {
		t.Fatalf("a tick made %d allocations", fewest)
	}
}

func TestStalledConnectionHoldsUpNoOther(t *testing.T) {
	const timeout = 300 * time.Millisecond
	e := newEnv(t, timeout)
	stalled, silent := newMock(t, e), newMock(t, e)
	stalled.conn.mu.Lock()
	defer stalled.conn.mu.Unlock()
	silent.until("the watchdog gives up on it", func() bool { return false })
	wantLost(t, silent.conn, "PeerTimeout")
}
