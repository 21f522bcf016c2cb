//go:build linux

package rdma_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/rdma"
)

// The conformance suite runs on soft0, or on the devices that these name.
var (
	deviceName = cmp.Or(os.Getenv("VERBENA_TEST_DEVICE"), "soft0")
	peerName   = cmp.Or(os.Getenv("VERBENA_TEST_PEER_DEVICE"), deviceName)
)

const (
	patience  = 30 * time.Second      // for what must happen
	quietTime = 50 * time.Millisecond // for what must not
	bufSize   = 64 << 10
	everyone  = rdma.LocalWrite | rdma.RemoteWrite | rdma.RemoteRead | rdma.RemoteAtomic
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func ok(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// refused checks that err is an OpError that matches target and has all the words.
func refused(t testing.TB, err, target error, words ...string) {
	t.Helper()
	if _, isOp := errors.AsType[*rdma.OpError](err); !isOp || !errors.Is(err, target) {
		t.Fatalf("got %v, want an OpError that matches %q", err, target)
	}
	for _, word := range words {
		if !strings.Contains(err.Error(), word) {
			t.Fatalf("%q does not mention %q", err, word)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Fatalf("%s is %v, want %v", what, got, want)
	}
}

func sameBytes(t testing.TB, got, want []byte) {
	t.Helper()
	if !bytes.Equal(got, want) {
		t.Fatalf("got %d bytes %.16x..., want %d bytes %.16x...", len(got), got, len(want), want)
	}
}

func untouched(t testing.TB, buf []byte) {
	t.Helper()
	sameBytes(t, buf, make([]byte, len(buf)))
}

func fill(buf []byte, seed byte) []byte {
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(buf)
	return buf
}

func within(t testing.TB, d time.Duration) context.Context {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), d)
	t.Cleanup(cancel)
	return ctx
}

func eventually(t testing.TB, what string, happened func() bool) {
	t.Helper()
	for deadline, pause := time.Now().Add(patience), time.Duration(0); !happened(); pause += 10 * time.Microsecond {
		if time.Now().After(deadline) {
			t.Fatalf("%s: still waiting after %v", what, patience)
		}
		time.Sleep(min(pause, time.Millisecond))
	}
}

// own returns a function that checks a constructor's result and closes it with the test.
func own[T interface{ Close() error }](object T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		ok(t, err)
		t.Cleanup(func() {
			if err := object.Close(); err != nil {
				t.Error(err)
			}
		})
		return object
	}
}

// end is one side of a test: a queue pair, with a registered buffer.
type end struct {
	t    testing.TB
	dev  *rdma.Device
	pd   *rdma.PD
	ch   *rdma.Channel
	cq   *rdma.CQ
	qp   *rdma.QP
	mr   *rdma.MR
	buf  []byte
	conn *rdma.CMConn // if it was connected through rdma_cm
}

func openEnd(t testing.TB, name string) *end {
	t.Helper()
	e := &end{t: t, buf: make([]byte, bufSize)}
	e.dev = own(rdma.Open(name))(t)
	e.pd = own(e.dev.NewPD())(t)
	e.ch = own(e.dev.NewChannel())(t)
	e.cq = own(e.dev.NewCQ(rdma.CQConfig{Depth: 1024, Channel: e.ch}))(t)
	e.mr = e.register(e.buf, everyone)
	return e
}

func (e *end) register(buf []byte, a rdma.Access) *rdma.MR {
	e.t.Helper()
	if !e.dev.Attr().Atomics {
		a &^= rdma.RemoteAtomic
	}
	return own(e.pd.Register(buf, a))(e.t)
}

// withQP returns a copy of e that has a new queue pair.
func (e *end) withQP(cfg rdma.QPConfig) *end {
	e.t.Helper()
	cfg.SendCQ = cmp.Or(cfg.SendCQ, e.cq)
	other := *e
	other.qp = own(e.pd.NewQP(cfg))(e.t)
	return &other
}

func unconnected(t testing.TB, cfg rdma.QPConfig) (a, b *end) {
	t.Helper()
	return openEnd(t, deviceName).withQP(cfg), openEnd(t, peerName).withQP(cfg)
}

func pair(t testing.TB, cfg rdma.QPConfig) (a, b *end) {
	t.Helper()
	a, b = unconnected(t, cfg)
	connect(a, b)
	return a, b
}

func connect(a, b *end) {
	a.t.Helper()
	if a.iWARP() {
		connectCM(a, b, nil, nil)
		return
	}
	ok(a.t, a.qp.Connect(b.qp.Endpoint()))
	ok(a.t, b.qp.Connect(a.qp.Endpoint()))
}

// address finds the IP address of a kernel device.
func (e *end) address() netip.Addr {
	e.t.Helper()
	addrs, err := net.InterfaceAddrs()
	ok(e.t, err)
	for _, a := range addrs {
		addr := netip.MustParsePrefix(a.String()).Addr()
		if !addr.IsGlobalUnicast() {
			continue
		}
		if c, err := rdma.ResolveCM(within(e.t, patience), addr, netip.AddrPortFrom(addr, 1)); err == nil {
			ok(e.t, c.Close())
			if c.DeviceName() == e.dev.Info().Name {
				return addr
			}
		}
	}
	e.t.Fatalf("%v has no IP address", e.dev)
	return netip.Addr{}
}

// request has a ask b for a connection, and returns the result of a's Connect to come.
func request(ctx context.Context, a, b *end, private []byte) <-chan error {
	t := a.t
	t.Helper()
	l := own(rdma.ListenCM(netip.AddrPortFrom(b.address(), 0)))(t)
	a.conn = own(rdma.ResolveCM(ctx, a.address(), l.Addr()))(t)
	connected := make(chan error, 1)
	go func() { connected <- a.conn.Connect(ctx, a.qp, private) }()
	b.conn = own(l.Next(ctx))(t)
	return connected
}

func connectCM(a, b *end, ask, answer []byte) {
	a.t.Helper()
	ctx := within(a.t, patience)
	connected := request(ctx, a, b, ask)
	ok(a.t, b.conn.Accept(ctx, b.qp, answer))
	ok(a.t, <-connected)
}

func (e *end) iWARP() bool { return e.dev.Info().IWARP }

// strict is false for the kernel's two emulations, which forgive what a card refuses.
func (e *end) strict() bool {
	vendor := e.dev.Attr().VendorID
	return e.dev.Info().Software || vendor != driver.VendorSoftRoCE && vendor != driver.VendorSoftIWARP
}

// offers reports whether the device has a service, and checks its refusal if not.
func offers(t *testing.T, kind rdma.QPType) bool {
	t.Helper()
	return openEnd(t, deviceName).offers(kind)
}

func (e *end) offers(kind rdma.QPType) bool {
	t := e.t
	t.Helper()
	if kind == rdma.RC || kind == rdma.DC && e.dev.Attr().DC || kind != rdma.DC && e.fullFeatured() && !e.iWARP() {
		return true
	}
	qp, err := e.pd.NewQP(rdma.QPConfig{Type: kind, SendCQ: e.cq})
	if err == nil && kind != rdma.DC && !e.iWARP() {
		ok(t, qp.Close())
		return true
	}
	refused(t, err, errors.ErrUnsupported)
	return false
}

// fullFeatured is false on a card that may lack a service, SRQs or inline data.
func (e *end) fullFeatured() bool {
	return e.dev.Info().Software || !e.strict() || e.dev.Attr().VendorID == driver.VendorMellanox
}

func (e *end) habits() driver.Provider { return driver.ProviderOf(e.dev.Attr().VendorID) }

// srq returns nil on a card that has none, and checks its refusal.
func (e *end) srq(cfg rdma.SRQConfig) *rdma.SRQ {
	e.t.Helper()
	if e.fullFeatured() || e.dev.Attr().MaxSRQ > 0 {
		return own(e.pd.NewSRQ(cfg))(e.t)
	}
	refused(e.t, errorOf(e.pd.NewSRQ(cfg)), errors.ErrUnsupported)
	return nil
}

func (e *end) sges(offsetsAndLengths ...int) []rdma.SGE {
	e.t.Helper()
	var list []rdma.SGE
	for i := 0; i < len(offsetsAndLengths); i += 2 {
		sge, err := e.mr.SGE(offsetsAndLengths[i], offsetsAndLengths[i+1])
		ok(e.t, err)
		list = append(list, sge)
	}
	return list
}

// access is a request on the peer's buffer at an offset.
func (e *end) access(op rdma.Opcode, off int, local []rdma.SGE) rdma.SendRequest {
	return rdma.SendRequest{Op: op, SGEs: local, RemoteAddr: e.mr.Addr() + uint64(off), RemoteKey: e.mr.RemoteKey()}
}

func message(local []rdma.SGE) rdma.SendRequest {
	return rdma.SendRequest{Op: rdma.OpSend, SGEs: local}
}

func (e *end) try(reqs ...rdma.SendRequest) error {
	_, err := e.qp.PostSend(reqs)
	return err
}

func (e *end) post(reqs ...rdma.SendRequest) {
	e.t.Helper()
	n, err := e.qp.PostSend(reqs)
	ok(e.t, err)
	equal(e.t, "the number posted", n, len(reqs))
}

// run posts one signalled request and returns its completion.
func (e *end) run(r rdma.SendRequest) rdma.Completion {
	e.t.Helper()
	r.ID, r.Flags = rand.Uint64(), r.Flags|rdma.Signaled
	e.post(r)
	c := e.next()
	equal(e.t, "the ID", c.ID, r.ID)
	equal(e.t, "the QPN", c.QPN, e.qp.Number())
	return c
}

func (e *end) do(r rdma.SendRequest) rdma.Completion {
	e.t.Helper()
	c := e.run(r)
	ok(e.t, c.Err())
	return c
}

// settle returns once earlier writes have landed, which iWARP's completions do not say.
func (e *end) settle(peer *end) {
	e.t.Helper()
	e.do(peer.access(rdma.OpRead, bufSize-1, e.sges(bufSize-1, 1)))
}

func (e *end) expect(id uint64, sges []rdma.SGE) {
	e.t.Helper()
	_, err := e.qp.PostRecv([]rdma.RecvRequest{{ID: id, SGEs: sges}})
	ok(e.t, err)
}

func (e *end) poll(into []rdma.Completion) []rdma.Completion {
	e.t.Helper()
	n, err := e.cq.Poll(into)
	ok(e.t, err)
	return into[:n]
}

func (e *end) next() rdma.Completion {
	e.t.Helper()
	var c [1]rdma.Completion
	eventually(e.t, "a completion", func() bool { return len(e.poll(c[:])) == 1 })
	return c[0]
}

func (e *end) received(id uint64, n int) rdma.Completion {
	e.t.Helper()
	c := e.next()
	ok(e.t, c.Err())
	equal(e.t, "the receive's ID", c.ID, id)
	equal(e.t, "the receive's length", int(c.Bytes), n)
	return c
}

func (e *end) quiet() {
	e.t.Helper()
	time.Sleep(quietTime)
	if got := e.poll(make([]rdma.Completion, 1)); len(got) != 0 {
		e.t.Fatalf("unexpected completion: %v", got[0])
	}
}

// failed checks a completion's status exactly on a strict device. The emulations
// often report a flush instead.
func (e *end) failed(c rdma.Completion, want rdma.Status) {
	e.t.Helper()
	failure, isFailure := errors.AsType[*rdma.CompletionError](c.Err())
	if !isFailure || e.strict() && failure.Status != want {
		e.t.Fatalf("got %v, want %v", c, want)
	}
}

func (e *end) query() rdma.QPAttr {
	e.t.Helper()
	attr, err := e.qp.Query()
	ok(e.t, err)
	return attr
}

func (e *end) breaks() {
	e.t.Helper()
	eventually(e.t, "the error state", func() bool { return e.query().State == rdma.StateError })
}

// denied posts a request that the peer must refuse. iWARP completes a write
// before the peer has seen it, so there only the broken connection shows.
func (e *end) denied(r rdma.SendRequest, want rdma.Status) {
	e.t.Helper()
	if c := e.run(r); !e.iWARP() || r.Op == rdma.OpRead {
		e.failed(c, want)
	}
	e.breaks()
}

func (e *end) event(want rdma.EventType) rdma.Event {
	e.t.Helper()
	ctx := within(e.t, patience)
	for {
		event, err := e.dev.NextEvent(ctx)
		ok(e.t, err)
		if event.Type == want {
			return event
		}
	}
}
