//go:build !race

package soft

import (
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/garbage"
)

func TestSteadyStateMakesNoGarbage(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		small, large, remote := a.memory(8), a.memory(1<<20), b.memory(1<<20)
		w, bind := a.bind(small, 0, 8, driver.RemoteRead)
		closeLater(t, w)
		inline := send(small)
		inline.Flags |= driver.Inline
		reqs := []driver.SendRequest{
			inline, send(large), access(driver.OpWrite, large, remote), access(driver.OpRead, large, remote),
			access(driver.OpFetchAdd, small, remote), bind,
			{Op: driver.OpInvalidate, Flags: driver.Signaled, RemoteKey: bind.RemoteKey},
		}
		receives, into := []driver.RecvRequest{{SGEs: remote.all()}, {SGEs: remote.all()}}, make([]driver.Completion, 1)
		round := func() {
			must(b.qp.PostRecv(receives))
			a.post(reqs...)
			for left := len(reqs) + len(receives); left > 0; runtime.Gosched() {
				for _, e := range [...]*end{a, b} {
					if left -= must(e.cq.Poll(into)); into[0].Status != driver.Success {
						t.Fatalf("got %+v", into)
					}
				}
			}
			check(t, a.cq.Arm(false))
			a.drainEvents()
			check(t, must(a.pd.Register(small.bytes, 0)).Close())
		}
		garbage.Check(t, "a round", 30, 0, round)
	})
}

func TestIdleLinksAllocateLittle(t *testing.T) {
	inUse := func() int {
		var m runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&m)
		return int(m.HeapAlloc + m.StackInuse)
	}
	for name, link := range linkers {
		t.Run(name, func(t *testing.T) {
			const links = 50
			server, client := newEnd(t), newEnd(t)
			src, dst := client.memory(100<<10), server.memory(100<<10)
			before := inUse()
			for range links {
				a, b := link.between(client.another(), server.another())
				connectEnds(a.another(), b.another())
				for range 48 {
					a.receive(src.all()...)
					b.receive(dst.all()...)
				}
				a.post(send(src))
				a.next(driver.Success)
				b.next(driver.Success)
			}
			each := (inUse() - before) / (2 * links)
			if t.Logf("%d bytes an end", each); each > 40<<10 {
				t.Fail()
			}
		})
	}
}
