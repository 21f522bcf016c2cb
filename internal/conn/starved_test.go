package conn

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/garbage"
	"github.com/verbena-rdma/verbena/internal/rail"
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
		runtime.GC()
		runtime.GC() // the second empties every pool
		before := mallocs()
		m.tick(0, time.Hour/beatsPerTimeout, time.Second)
		fewest = min(fewest, mallocs()-before)
		if f := m.frames[0]; f.Kind != wire.Starved || f.Size != 1000 {
			t.Fatalf("the peer got %+v", f)
		}
	}
	if fewest != 0 {
		t.Fatalf("a tick made %d allocations", fewest)
	}
}

// Go does not promise this of a sync.Map.
func TestFindingTheConnectionsToTickAllocatesNothing(t *testing.T) {
	const conns = 100
	for e, i := newEnv(t, time.Hour), 0; i < conns; i++ {
		newMock(t, e)
	}
	found := 0
	garbage.Check(t, "a walk", 20, 0, func() {
		found = 0
		for range watched {
			found++
		}
	})
	if found < conns {
		t.Fatalf("found %d of %d connections", found, conns)
	}
}

func TestStalledConnectionHoldsUpNoOther(t *testing.T) {
	const timeout = 300 * time.Millisecond
	e := newEnv(t, timeout)
	stalled, silent := newMock(t, e), newMock(t, e)
	stalled.conn.mu.Lock()
	defer stalled.conn.mu.Unlock()
	wantLost(t, silent.conn, "PeerTimeout")
}

func TestPollThatStallsSilencesNoConnection(t *testing.T) {
	m := newMock(t, newEnv(t, time.Hour))
	var polling sync.WaitGroup
	defer polling.Wait()
	var stall sync.Mutex
	stall.Lock()
	defer stall.Unlock()
	m.stalls.Store(&stall)
	m.locked(func() { m.conn.pulse.stall, m.conn.pulse.silence = time.Hour/2, time.Hour/2 }) // makes the tick poll

	polling.Go(func() { m.tick(0, time.Minute, time.Second) })
	if f := m.expect(wire.Starved); f.Size != 1000 {
		t.Fatalf("the first notice is %+v", f)
	}
	eventually(t, "the next notice goes out", func() (out bool) {
		polling.Go(func() { m.tick(0, time.Minute, 2*time.Second) })
		m.locked(func() { out = m.conn.pulse.grace == 2*time.Second })
		return out
	})
	m.expect(wire.Starved)
}

func TestOneGoroutineWritesEveryStreamedNotice(t *testing.T) {
	e, written := newEnv(t, time.Hour), 0
	for range 4 {
		newMockWith(t, e, rail.Caps{StandIn: func() { written++ }})
	}
	if standInForWriters(); written != 4 {
		t.Fatalf("it wrote for %d of 4", written)
	}
}
