//go:build linux

package rdma_test

import (
	"context"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestCM(t *testing.T) {
	for _, remote := range []netip.AddrPort{{}, netip.MustParseAddrPort("127.0.0.1:0")} {
		_, err := rdma.ResolveCM(t.Context(), netip.Addr{}, remote)
		refused(t, err, syscall.EINVAL, "an address and a port")
	}
	if openEnd(t, deviceName).dev.Info().Software { // rdma_cm serves only the kernel's devices
		return
	}
	for name, test := range map[string]func(t *testing.T, a, b *end){
		"carries data and private data": cmCarriesData,
		"disconnects from either side":  cmDisconnects,
		"rejects":                       cmRejects,
		"finds no listener":             cmFindsNoListener,
		"is cancelled":                  cmIsCancelled,
		"survives mistakes":             cmSurvivesMistakes,
		"listens":                       cmListens,
	} {
		t.Run(name, func(t *testing.T) {
			a, b := unconnected(t, rdma.QPConfig{TrafficClass: 104})
			test(t, a, b)
		})
	}
}

func (e *end) privateDataIs(want []byte) {
	e.t.Helper()
	got := e.conn.PrivateData()
	sameBytes(e.t, got[:min(len(got), len(want))], want)
	untouched(e.t, got[len(want):])
}

func (e *end) ends() {
	e.t.Helper()
	select {
	case <-e.conn.Done():
	case <-time.After(patience):
		e.t.Fatalf("%v has not ended", e.conn)
	}
}

func cmCarriesData(t *testing.T, a, b *end) {
	ok(t, b.qp.Init(rdma.InitAttr{}))
	b.expect(1, b.sges(0, 100))
	ask, answer := fill(make([]byte, 56), 1), fill(make([]byte, 196), 2)
	connectCM(a, b, ask, answer)
	b.privateDataIs(ask)
	a.privateDataIs(answer)
	equal(t, "the devices", [2]string{a.conn.DeviceName(), b.conn.DeviceName()}, [2]string{deviceName, peerName})
	equal(t, "the listener's address", a.conn.RemoteAddr(), b.conn.LocalAddr())
	equal(t, "the caller's address", b.conn.RemoteAddr().Addr(), a.conn.LocalAddr().Addr())

	a.do(message(a.sges(0, 100)))
	b.received(1, 100)
	a.settle(b)
	b.settle(a)
	for _, e := range []*end{a, b} {
		got := e.query()
		equal(t, "the state", got.State, rdma.StateRTS)
		if !e.iWARP() { // whose class is on its TCP socket
			equal(t, "the traffic class", got.Path.TrafficClass, 104)
			equal(t, "the RNR timer", got.MinRNRTimer, 640*time.Microsecond)
			equal(t, "the RNR retries", got.RNRRetries, 7)
		}
	}
}

func cmDisconnects(t *testing.T, a, b *end) {
	for _, leave := range []func() error{
		func() error { return a.conn.Disconnect() }, func() error { return b.conn.Disconnect() },
		func() error { return a.conn.Close() }, func() error { return b.conn.Close() },
	} {
		a, b = a.withQP(rdma.QPConfig{}), b.withQP(rdma.QPConfig{})
		connectCM(a, b, nil, nil)
		a.expect(1, nil)
		b.expect(1, nil)
		ok(t, leave())
		for _, e := range []*end{a, b} {
			e.ends()
			equal(t, "the receive's status", e.next().Status, rdma.Flushed)
			ok(t, e.conn.Disconnect())
		}
	}
}

func cmRejects(t *testing.T, a, b *end) {
	connected := request(within(t, patience), a, b, nil)
	refused(t, b.conn.Reject(make([]byte, 149)), syscall.EINVAL, "148")
	ok(t, b.conn.Reject([]byte("busy")))
	refused(t, <-connected, syscall.ECONNREFUSED)
	a.privateDataIs([]byte("busy"))
	a.ends()
	refused(t, b.conn.Accept(t.Context(), b.qp, nil), syscall.ENOTCONN)

	a = a.withQP(rdma.QPConfig{})
	connected = request(within(t, patience), a, b, nil)
	ok(t, b.conn.Close())
	refused(t, <-connected, syscall.ECONNREFUSED)
}

func cmFindsNoListener(t *testing.T, a, b *end) {
	l := own(rdma.ListenCM(netip.AddrPortFrom(b.address(), 0)))(t)
	ok(t, l.Close())
	ctx := within(t, patience)
	a.conn = own(rdma.ResolveCM(ctx, a.address(), l.Addr()))(t)
	refused(t, a.conn.Connect(ctx, a.qp, nil), syscall.ECONNREFUSED, l.Addr().String())
}

func cmIsCancelled(t *testing.T, a, b *end) {
	ctx, cancel := context.WithCancel(within(t, patience))
	connected := request(ctx, a, b, nil)
	cancel()
	refused(t, <-connected, context.Canceled)
	a.ends()
	ok(t, b.conn.Close())
	_, err := rdma.ResolveCM(ctx, netip.Addr{}, a.conn.RemoteAddr())
	refused(t, err, context.Canceled)
}

func cmSurvivesMistakes(t *testing.T, a, b *end) {
	ctx := within(t, patience)
	connected := request(ctx, a, b, nil)
	elsewhere := openEnd(t, "soft0").withQP(rdma.QPConfig{})
	refused(t, b.conn.Accept(ctx, nil, nil), syscall.EINVAL, "RC queue pair")
	refused(t, b.conn.Accept(ctx, elsewhere.qp, nil), syscall.EINVAL, "soft0", "DeviceName")
	refused(t, b.conn.Accept(ctx, b.qp, make([]byte, 197)), syscall.EINVAL, "196")
	refused(t, b.conn.Connect(ctx, b.qp, nil), syscall.EINVAL, "Accept or Reject")
	refused(t, b.conn.Disconnect(), syscall.ENOTCONN)
	ok(t, b.conn.Accept(ctx, b.qp, nil))
	ok(t, <-connected)
	refused(t, a.conn.Connect(ctx, a.qp, nil), syscall.EINVAL, "already")
	a.settle(b)
}

func cmListens(t *testing.T, a, b *end) {
	l := own(rdma.ListenCM(netip.AddrPort{}))(t)
	equal(t, "whether the address is unspecified", l.Addr().Addr().IsUnspecified(), true)
	_, err := rdma.ListenCM(l.Addr())
	refused(t, err, syscall.EADDRINUSE)
	_, err = l.Next(within(t, time.Millisecond))
	refused(t, err, context.DeadlineExceeded)

	ctx := within(t, patience)
	a.conn = own(rdma.ResolveCM(ctx, a.address(), netip.AddrPortFrom(b.address(), l.Addr().Port())))(t)
	results := make(chan error, 1)
	go func() { results <- a.conn.Connect(ctx, a.qp, nil) }()
	b.conn = own(l.Next(ctx))(t)
	ok(t, b.conn.Accept(ctx, b.qp, nil))
	ok(t, <-results)

	go func() { results <- errorOf(l.Next(ctx)) }()
	ok(t, l.Close())
	refused(t, <-results, rdma.ErrClosed)
	a.settle(b) // the connection outlives its listener
}
