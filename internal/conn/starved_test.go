package conn

import (
	"context"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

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
		m.conn.tick(0, time.Hour/beatsPerTimeout, time.Second)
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

func TestPollThatStallsSilencesNoConnection(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that the tick polls before the keeper can
	e := newEnv(t, time.Hour)
	stalled, healthy := newMock(t, e), newMock(t, e)
	tick := func(grace time.Duration) { healthy.conn.tick(0, time.Minute, grace) }
	var polling sync.WaitGroup
	defer polling.Wait()
	healthy.conn.mu.Lock()
	healthy.conn.stall = time.Hour / 2 // makes the tick poll
	healthy.conn.mu.Unlock()
	stalled.conn.mu.Lock()
	defer stalled.conn.mu.Unlock()
	stalled.send(wire.Frame{Kind: wire.Ping})

	polling.Go(func() { tick(time.Second) })
	runtime.Gosched()
	if f := healthy.expect(wire.Starved); f.Size != 1000 {
		t.Fatalf("the first notice is %+v", f)
	}
	healthy.until("the next notice", func() bool {
		tick(2 * time.Second)
		return slices.ContainsFunc(healthy.frames, func(f wire.Frame) bool { return f.Size == 2000 })
	})
	check(t, healthy.conn.Err())
}

// countingSocket is no *net.TCPConn, so goroutines read and write it, as they do TLS.
type countingSocket struct {
	net.Conn
	writes atomic.Int64
}

func (s *countingSocket) Write(p []byte) (int, error) {
	s.writes.Add(1)
	return s.Conn.Write(p)
}

func TestOneGoroutineWritesEveryStreamedNotice(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1)) // so that no writer runs until the test yields
	starved, peers := newEnv(t, time.Hour), newEnv(t, time.Hour)
	conns, sockets := make([]*Conn, 4), make([]countingSocket, 4)
	for i := range conns {
		peer := accept(t, peers, func(ctx context.Context, sock net.Conn) (err error) {
			sockets[i].Conn = sock
			conns[i], err = starved.Establish(ctx, Socket{Conn: &sockets[i], Dialer: true, Exclusive: true})
			return err
		})
		wantUsable(t, conns[i], peer)
	}
	grace := time.Duration(0)
	// A writer that is still busy with earlier output spoils a round.
	eventually(t, "every notice is written without yielding", func() bool {
		grace += time.Millisecond
		for i, c := range conns {
			sockets[i].writes.Store(0)
			c.tick(0, time.Minute, grace)
		}
		standInForWriters()
		for i := range sockets {
			if sockets[i].writes.Load() == 0 {
				return false
			}
		}
		return true
	})
	if grace > 3*time.Millisecond {
		t.Fatalf("it took %d rounds, so the links' own writers did it", grace.Milliseconds())
	}
}
