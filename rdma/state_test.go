//go:build linux

package rdma_test

import (
	"errors"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

// stepwise connects a to b with the given last step, and b to a as usual. On
// iWARP it checks that the steps are refused, and returns false.
func stepwise(a, b *end, rts rdma.RTSAttr) bool {
	t, peer := a.t, b.qp.Endpoint()
	t.Helper()
	ok(t, a.qp.Init(rdma.InitAttr{}))
	err := a.qp.ReadyToReceive(rdma.RTRAttr{Path: a.qp.PathTo(peer), DestQPN: peer.QPN, RecvPSN: peer.PSN})
	if a.iWARP() {
		refused(t, err, errors.ErrUnsupported, "connection manager")
		refused(t, a.qp.Connect(peer), errors.ErrUnsupported, "connection manager")
		return false
	}
	ok(t, err)
	equal(t, "the state", a.query().State, rdma.StateRTR)
	refused(t, a.try(message(nil)), syscall.EINVAL, "RTS")
	ok(t, a.qp.ReadyToSend(rts))
	ok(t, b.qp.Connect(a.qp.Endpoint()))
	return true
}

func TestStepsAndQuery(t *testing.T) {
	a, b := unconnected(t, rdma.QPConfig{TrafficClass: 104, ServiceLevel: 3})
	rts := rdma.RTSAttr{SendPSN: new(uint32(0xfffffe)), MaxReadsIssued: 2, Timeout: time.Second, Retries: 3, RNRRetries: 4}
	if !stepwise(a, b, rts) {
		return
	}
	got, peer := a.query(), b.qp.Endpoint()
	equal(t, "the state", got.State, rdma.StateRTS)
	equal(t, "the peer", got.DestQPN, peer.QPN)
	class := uint8(104)
	if a.header() == 0 {
		peer.GID, class = rdma.GID{}, 0
	}
	equal(t, "the peer's GID", got.Path.GID, peer.GID)
	equal(t, "the MTU", got.MTU, peer.MTU)
	equal(t, "the PSNs", [2]uint32{got.SendPSN, got.RecvPSN}, [2]uint32{0xfffffe, peer.PSN})
	equal(t, "the limits", [3]int{got.MaxReadsIssued, got.Retries, got.RNRRetries}, [3]int{2, 3, 4})
	equal(t, "the timeout", got.Timeout, 4096*time.Nanosecond<<18)
	for _, attr := range []rdma.QPAttr{got, b.query()} {
		equal(t, "the traffic class", attr.Path.TrafficClass, class)
		if a.strict() { // rxe does not store it
			equal(t, "the service level", attr.Path.ServiceLevel, 3)
		}
	}
	fill(a.buf, 1)
	a.do(b.access(rdma.OpWrite, 0, a.sges(0, bufSize))) // across the wrap of the PSN
	sameBytes(t, b.buf, a.buf)
}

func TestConnectChoosesSoundSettings(t *testing.T) {
	a, b := openEnd(t, deviceName).withQP(rdma.QPConfig{}), openEnd(t, peerName).withQP(rdma.QPConfig{MTU: 512})
	connect(a, b)
	fill(a.buf, 1)
	a.do(b.access(rdma.OpWrite, 0, a.sges(0, bufSize-1)))
	a.settle(b)
	sameBytes(t, b.buf, a.buf)
	for _, e := range []*end{a, b} {
		got := e.query()
		equal(t, "the state", got.State, rdma.StateRTS)
		if e.iWARP() { // TCP does the rest
			continue
		}
		equal(t, "the MTU", got.MTU, 512)
		equal(t, "the timeout", got.Timeout.Round(time.Millisecond), 67*time.Millisecond)
		equal(t, "the retries", [2]int{got.Retries, got.RNRRetries}, [2]int{7, 7})
		equal(t, "the RNR timer", got.MinRNRTimer, 640*time.Microsecond)
		equal(t, "the reads in flight", got.MaxReadsIssued, min(e.dev.Attr().MaxReadsIssued, b.qp.Endpoint().MaxReadsServed))
	}
}

func TestRefusedStepNamesTheAttribute(t *testing.T) {
	a, b := unconnected(t, rdma.QPConfig{})
	equal(t, "the state", a.query().State <= rdma.StateInit, true) // iWARP has no RESET
	refused(t, a.try(message(nil)), syscall.EINVAL, "RTS")
	_, err := a.qp.PostRecv([]rdma.RecvRequest{{}})
	refused(t, err, syscall.EINVAL, "RESET")
	refused(t, a.qp.ReadyToSend(rdma.RTSAttr{}), syscall.EINVAL, "RESET, not RTR")
	refused(t, a.qp.Init(rdma.InitAttr{Port: 99}), syscall.EINVAL, "no port 99")
	refused(t, a.qp.Init(rdma.InitAttr{Access: rdma.WindowBind}), syscall.EINVAL, "Access")
	if a.iWARP() {
		return
	}
	refused(t, a.qp.ReadyToReceive(rdma.RTRAttr{}), syscall.EINVAL, "RESET, not INIT")
	refused(t, a.qp.Connect(rdma.Endpoint{}), syscall.EINVAL, "DestQPN", "missing")
	peer := b.qp.Endpoint()
	good := rdma.RTRAttr{Path: a.qp.PathTo(peer), DestQPN: peer.QPN}
	for word, spoil := range map[string]func(*rdma.RTRAttr){
		"is missing":        func(r *rdma.RTRAttr) { r.Path = rdma.Path{} },
		"MTU is 1500":       func(r *rdma.RTRAttr) { r.MTU = 1500 },
		"DestQPN":           func(r *rdma.RTRAttr) { r.DestQPN = 1 << 24 },
		"RecvPSN":           func(r *rdma.RTRAttr) { r.RecvPSN = 1 << 24 },
		"MaxReadsServed":    func(r *rdma.RTRAttr) { r.MaxReadsServed = 256 },
		"MinRNRTimer":       func(r *rdma.RTRAttr) { r.MinRNRTimer = time.Second },
		"Path.Port":         func(r *rdma.RTRAttr) { r.Path.Port = 99 },
		"Path.ServiceLevel": func(r *rdma.RTRAttr) { r.Path.ServiceLevel = 16 },
		"GID index 200":     func(r *rdma.RTRAttr) { r.Path.GIDIndex = new(200) },
	} {
		attr := good
		spoil(&attr)
		refused(t, a.qp.ReadyToReceive(attr), syscall.EINVAL, word, "RTR")
	}
	ok(t, a.qp.ReadyToReceive(good))
	for word, attr := range map[string]rdma.RTSAttr{
		"SendPSN": {SendPSN: new(uint32(1 << 24))}, "MaxReadsIssued": {MaxReadsIssued: 256},
		"Retries": {Retries: 8}, "RNRRetries": {RNRRetries: 8},
	} {
		refused(t, a.qp.ReadyToSend(attr), syscall.EINVAL, word)
	}
	ok(t, a.qp.ReadyToSend(rdma.RTSAttr{MaxReadsIssued: -1}))
	refused(t, a.try(b.access(rdma.OpRead, 0, a.sges(0, 1))), syscall.EINVAL, "MaxReadsIssued")
	refused(t, a.qp.Connect(peer), syscall.EINVAL, "RTS, not INIT")
}

func TestSendWaitsForAReceive(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	a.post(rdma.SendRequest{Op: rdma.OpSend, SGEs: a.sges(0, 8), Flags: rdma.Signaled})
	if a.iWARP() { // which has no RNR
		b.breaks()
		return
	}
	a.quiet()
	b.expect(1, b.sges(0, 8))
	b.received(1, 8)
	ok(t, new(a.next()).Err())
}

func TestRNRRetriesRunOut(t *testing.T) {
	for _, retries := range []int{-1, 2} {
		a, b := unconnected(t, rdma.QPConfig{})
		if stepwise(a, b, rdma.RTSAttr{RNRRetries: retries}) {
			equal(t, "the status", a.run(message(a.sges(0, 8))).Status, rdma.RNRRetriesExceeded)
			a.breaks()
			equal(t, "the peer's state", b.query().State, rdma.StateRTS)
		}
	}
}

func TestRetriesRunOutWhenThePeerIsGone(t *testing.T) {
	a, b := unconnected(t, rdma.QPConfig{})
	if stepwise(a, b, rdma.RTSAttr{Timeout: 4 * time.Millisecond, Retries: 2}) {
		ok(t, b.qp.Close())
		equal(t, "the status", a.run(b.access(rdma.OpWrite, 0, a.sges(0, 8))).Status, rdma.RetriesExceeded)
	}
}

func TestFailFlushesEverything(t *testing.T) {
	a, _ := pair(t, rdma.QPConfig{})
	want := map[uint64]bool{}
	for id := range uint64(3) {
		a.expect(id, a.sges(0, 8))
		want[id] = true
		if !a.iWARP() { // unsignalled, and stalled for want of a receive
			a.post(rdma.SendRequest{ID: 10 + id, Op: rdma.OpSend, SGEs: a.sges(8, 8)})
			want[10+id] = true
		}
	}
	ok(t, a.qp.Fail())
	ok(t, a.qp.Fail())
	if a.strict() && a.fullFeatured() { // the emulations may sit on a request that comes this late, and some cards refuse it
		a.expect(20, nil)
		a.post(rdma.SendRequest{ID: 21, Op: rdma.OpSend})
		want[20], want[21] = true, true
	}
	for len(want) > 0 {
		c := a.next()
		equal(t, "the completion", c, rdma.Completion{ID: c.ID, QPN: a.qp.Number(), Status: rdma.Flushed, VendorError: c.VendorError})
		equal(t, "whether it was due", want[c.ID], true)
		delete(want, c.ID)
	}
	a.quiet()
}

func TestFailDoesNotOpenAQueue(t *testing.T) {
	e := openEnd(t, deviceName).withQP(rdma.QPConfig{})
	ok(t, e.qp.Init(rdma.InitAttr{}))
	ok(t, e.qp.Fail())
	refused(t, e.try(message(nil)), syscall.EINVAL, "RTS")
}

func TestResetAllowsAnotherConnection(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	a.settle(b)
	ok(t, a.qp.Fail())
	if a.iWARP() {
		refused(t, a.qp.Reset(), errors.ErrUnsupported, "iWARP")
		return
	}
	ok(t, a.qp.Reset())
	refused(t, a.try(message(nil)), syscall.EINVAL, "RTS")
	b = b.withQP(rdma.QPConfig{})
	connect(a, b)
	b.expect(1, b.sges(0, 8))
	a.do(message(a.sges(0, 8)))
	b.received(1, 8)
}

func TestBadConfigNamesTheField(t *testing.T) {
	e, other := openEnd(t, deviceName), openEnd(t, deviceName)
	limits := e.dev.Attr()
	for word, cfg := range map[string]rdma.QPConfig{
		"Type 9": {Type: 9}, "SendDepth is -1": {SendDepth: -1}, "RecvDepth": {RecvDepth: limits.MaxQPDepth + 1},
		"SendSGE": {SendSGE: limits.MaxSGE + 1}, "RecvSGE": {RecvSGE: -1}, "Inline is -1": {Inline: -1},
		"no port 9": {Port: 9}, "GID index -1": {GIDIndex: new(-1)}, "GID index 200": {GIDIndex: new(200)},
		"MTU is 100": {MTU: 100}, "ServiceLevel": {ServiceLevel: 16}, "same Device": {RecvCQ: other.cq},
	} {
		cfg.SendCQ = e.cq
		_, err := e.pd.NewQP(cfg)
		refused(t, err, syscall.EINVAL, word)
	}
	_, err := e.pd.NewQP(rdma.QPConfig{})
	refused(t, err, syscall.EINVAL, "SendCQ")
	for word, cfg := range map[string]rdma.CQConfig{
		"Depth is -1": {Depth: -1}, "outside": {Depth: limits.MaxCQDepth + 1}, "Channel": {Channel: other.ch},
	} {
		_, err = e.dev.NewCQ(cfg)
		refused(t, err, syscall.EINVAL, word)
	}
	if e.fullFeatured() {
		refused(t, errorOf(e.pd.NewSRQ(rdma.SRQConfig{Depth: -1})), syscall.EINVAL, "Depth")
		refused(t, errorOf(e.pd.NewQP(rdma.QPConfig{SendCQ: e.cq, Inline: 1 << 20})), syscall.EINVAL, "Inline")
	}
	refused(t, own(e.dev.NewCQ(rdma.CQConfig{}))(t).Arm(), syscall.EINVAL, "Channel")
}
