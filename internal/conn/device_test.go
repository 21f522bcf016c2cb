package conn

import (
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/verbena-rdma/verbena/rdma"
)

// No device here raises these on demand, so they enter where the device's would.
func TestDeviceEventsEndTheConnectionsThatTheyName(t *testing.T) {
	for _, c := range []struct {
		event         rdma.EventType
		about         func(*Conn) rdma.Event
		named, others bool // are lost
	}{
		{rdma.EventQPFatal, func(c *Conn) rdma.Event { return rdma.Event{QP: c.main.QP} }, true, false},
		{rdma.EventQPAccessError, func(c *Conn) rdma.Event { return rdma.Event{QP: c.bulk.QP} }, true, false},
		{rdma.EventQPRequestError, func(*Conn) rdma.Event { return rdma.Event{} }, false, false}, // its QP is gone
		{rdma.EventEstablished, func(c *Conn) rdma.Event { return rdma.Event{QP: c.main.QP} }, false, false},
		{rdma.EventPortError, func(*Conn) rdma.Event { return rdma.Event{Port: 1} }, false, false},
		{rdma.EventCQError, func(c *Conn) rdma.Event { return rdma.Event{CQ: c.member.CQ()} }, true, true},
		{rdma.EventDeviceFatal, func(*Conn) rdma.Event { return rdma.Event{} }, true, true},
	} {
		t.Run(c.event.String(), func(t *testing.T) {
			e := newEnv(t, time.Hour)
			core, logs := observer.New(zap.InfoLevel)
			e.cfg.Log = zap.New(core)
			named, namedPeer := honestPair(t, e)
			other, otherPeer := honestPair(t, e)
			event := c.about(named)
			event.Type = c.event
			spared := !c.others || c.event == rdma.EventCQError && other.member.CQ() != event.CQ
			e.deviceEvent(named.device, event)

			want := func(ours, theirs *Conn, lost bool) {
				if !lost {
					wantUsable(t, ours, theirs)
					return
				}
				wantLost(t, ours, c.event.String())
				wantLost(t, theirs, "")
			}
			want(named, namedPeer, c.named)
			want(other, otherPeer, !spared)
			if logged := logs.FilterMessage("port event").Len() == 1; logged != (event.Port != 0) {
				t.Fatalf("the log is %v", logs.All())
			}

			later, laterPeer := honestPair(t, e)
			wantUsable(t, later, laterPeer)
			if reopened := later.device != named.device; reopened != (c.event == rdma.EventDeviceFatal) {
				t.Fatalf("the device was opened afresh: %v", reopened)
			}
		})
	}
}

// Nothing is in flight, so only a flushed receive and the hang-up can tell the two ends.
func TestQueuePairThatFailsWhileIdleEndsBothSides(t *testing.T) {
	ours, theirs := honestPair(t, newEnv(t, time.Hour))
	wantUsable(t, ours, theirs)
	check(t, ours.main.Fail())
	wantLost(t, ours, "")
	wantLost(t, theirs, "")
}
