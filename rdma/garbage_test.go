//go:build linux && !race

package rdma_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/garbage"
	"github.com/verbena-rdma/verbena/rdma"
)

// The requests are built on the stack each time, so this also shows that none escapes.
func TestDataPathMakesNoGarbage(t *testing.T) {
	sges := twoSGEs(t)
	a, b := pair(t, rdma.QPConfig{SendSGE: sges})
	var ah *rdma.AH
	var ud *end
	if a.offers(rdma.UD) {
		ud = a.withQP(rdma.QPConfig{Type: rdma.UD})
		ok(t, ud.qp.Connect(rdma.Endpoint{}))
		ah = ud.towards(ud.qp.Endpoint()).AH
	}
	from, to, write := a.sges(0, 64)[0], b.sges(0, 128)[0], b.access(rdma.OpWrite, 1000, nil)
	finish := func(e *end) {
		var got [4]rdma.Completion
		for len(e.poll(got[:])) == 0 {
			_, err := e.ch.Drain()
			ok(t, err)
		}
		ok(t, got[0].Err())
	}
	garbage.Check(t, "a round", 100, 0, func() {
		ok(t, b.cq.Arm())
		_, err := b.qp.PostRecv([]rdma.RecvRequest{{SGEs: []rdma.SGE{to}}})
		ok(t, err)
		_, err = a.qp.PostSend([]rdma.SendRequest{
			{Op: rdma.OpWrite, SGEs: []rdma.SGE{from}, RemoteAddr: write.RemoteAddr, RemoteKey: write.RemoteKey},
			{Op: rdma.OpSend, SGEs: []rdma.SGE{from, from}[:sges], Flags: rdma.Signaled},
		})
		ok(t, err)
		finish(a)
		finish(b)
		_, err = b.ch.Drain()
		ok(t, err)
		if ud != nil {
			_, err = ud.qp.PostSend([]rdma.SendRequest{{Op: rdma.OpSend, Flags: rdma.Signaled, To: &rdma.Destination{AH: ah, QPN: ud.qp.Number()}}})
			ok(t, err)
			finish(ud)
		}
	})
}

func TestReregisterMakesNoGarbage(t *testing.T) {
	e := openEnd(t, deviceName)
	garbage.Check(t, "a round", 100, 0, func() {
		ok(t, e.mr.Reregister(e.buf[:100], rdma.LocalWrite))
		ok(t, e.mr.Reregister(nil, 0))
	})
}
