//go:build !race

package software_test

import (
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/internal/garbage"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestSteadyStateMakesNoGarbage(t *testing.T) {
	each(t, func(t *testing.T, h hosts) {
		const size = 300 << 10
		a, b := h.leanEnds(t)
		exposed, local := b.expose(t, make([]byte, size), 4<<10), make([]byte, size)
		ops := []*rail.Op{
			opOn(rail.Write, local, size, exposed), opOn(rail.Read, local, 4<<10, exposed),
			opOn(rail.Write, local[:64], size, exposed), opOn(rail.FetchAdd, local[:8], size, exposed),
		}
		garbage.Check(t, "frames and ops", 20, 0, func() {
			for _, n := range []int{64, a.caps.MaxFrame} {
				a.send(local[:n])
				b.receive()
			}
			for _, op := range ops {
				a.post(op)
				a.await()
			}
		})
	})
}

func TestFirstFrameAllocatesNothing(t *testing.T) {
	each(t, func(t *testing.T, h hosts) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
		body, least := make([]byte, 32), ^uint64(0)
		for range 5 { // another goroutine may allocate meanwhile
			a, _ := h.leanEnds(t)
			runtime.GC()
			runtime.GC() // the pools are empty
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			a.send(body)
			runtime.ReadMemStats(&after)
			least = min(least, after.Mallocs-before.Mallocs)
		}
		if least > 0 {
			t.Errorf("%d allocations", least)
		}
	})
}

func TestIdleRailsKeepLittleAllocated(t *testing.T) {
	const pairs, size, limit = 20, 1 << 20, 16 << 10
	live := func() int {
		runtime.GC()
		runtime.GC()
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return int(stats.HeapAlloc)
	}
	each(t, func(t *testing.T, h hosts) {
		local, lent := make([]byte, size), make([]byte, size)
		before := live()
		for range pairs {
			a, b := h.leanEnds(t)
			exposed := b.expose(t, lent, size)
			for _, kind := range []rail.Kind{rail.Write, rail.Read} {
				a.post(opOn(kind, local, 4<<10, exposed))
				a.await()
			}
			a.send(local[:a.caps.MaxFrame])
			b.receive()
		}
		// The last pair gives up its large buffers at its next poll.
		testenv.Eventually(t, "each end keeps little", func() bool { return (live()-before)/(2*pairs) <= limit })
		runtime.KeepAlive(local)
	})
}
