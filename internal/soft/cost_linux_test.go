//go:build !race

package soft

import (
	"testing"
	"time"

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
			for left := len(reqs) + len(receives); left > 0; time.Sleep(time.Microsecond) { // a spinner would starve the sockets
				for _, e := range [...]*end{a, b} {
					if left -= must(e.cq.Poll(into)); into[0].Status != driver.Success {
						t.Fatalf("got %+v", into)
					}
				}
			}
			check(t, a.cq.Arm(false))
			a.drainEvents()
		}
		garbage.Check(t, "a round", 30, 0, round)
	})
}
