//go:build linux

package rdma_test

import (
	"encoding/binary"
	"errors"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestUC(t *testing.T) {
	if !offers(t, rdma.UC) {
		return
	}
	a, b := pair(t, rdma.QPConfig{Type: rdma.UC})
	fill(a.buf, 1)
	b.expect(1, b.sges(10_000, 10_000))
	a.do(b.access(rdma.OpWrite, 0, a.sges(0, 10_000)))
	a.do(message(a.sges(10_000, 10_000)))
	b.received(1, 10_000)
	sameBytes(t, b.buf[:20_000], a.buf[:20_000])
	refused(t, a.try(b.access(rdma.OpRead, 0, a.sges(0, 8))), errors.ErrUnsupported, "UC", "read")

	a.do(message(a.sges(0, 8))) // nobody receives it, and nobody is told
	b.quiet()
	equal(t, "the peer's state", b.query().State, rdma.StateRTS)
}

const queueKey = 0x11111111

func (e *end) towards(peer rdma.Endpoint) *rdma.Destination {
	e.t.Helper()
	return &rdma.Destination{AH: own(e.pd.NewAH(e.qp.PathTo(peer)))(e.t), QPN: peer.QPN, QKey: queueKey}
}

func addressed(r rdma.SendRequest, to *rdma.Destination) rdma.SendRequest {
	r.To = to
	return r
}

// header is the flag of a datagram within one subnet, where InfiniBand needs no global header.
func (e *end) header() rdma.CompletionFlags {
	port, err := e.dev.Port(1)
	if ok(e.t, err); port.LinkLayer == rdma.LinkInfiniBand && !port.NeedsGRH && !e.dev.Info().Software {
		return 0
	}
	return rdma.WithGRH
}

func TestUDReachesManyPeers(t *testing.T) {
	if !offers(t, rdma.UD) {
		return
	}
	cfg := rdma.QPConfig{Type: rdma.UD, QKey: queueKey}
	a, b := pair(t, cfg)
	c := openEnd(t, peerName).withQP(cfg)
	ok(t, c.qp.Connect(rdma.Endpoint{}))
	equal(t, "the queue key", c.query().QKey, queueKey)
	mtu := a.qp.Endpoint().MTU
	fill(a.buf, 1)
	for _, peer := range []*end{b, c} {
		peer.expect(1, peer.sges(0, rdma.GRHSize+mtu))
		a.do(rdma.SendRequest{Op: rdma.OpSendImm, Imm: 7, SGEs: a.sges(0, mtu), To: a.towards(peer.qp.Endpoint())})
		got := peer.received(1, rdma.GRHSize+mtu)
		equal(t, "the sender", got.SourceQPN, a.qp.Number())
		equal(t, "the immediate", got.Imm, 7)
		equal(t, "the flags", got.Flags, a.header()|rdma.WithImm)
		sameBytes(t, peer.buf[rdma.GRHSize:][:mtu], a.buf[:mtu])
	}

	wrongKey := a.towards(b.qp.Endpoint())
	wrongKey.QKey++
	b.expect(2, b.sges(0, 100))
	a.do(addressed(message(a.sges(0, 1)), wrongKey))
	a.do(addressed(message(a.sges(0, 2)), a.towards(b.qp.Endpoint())))
	b.received(2, rdma.GRHSize+2)
}

func TestUDMistakes(t *testing.T) {
	if !offers(t, rdma.UD) {
		return
	}
	a, b := pair(t, rdma.QPConfig{Type: rdma.UD, QKey: queueKey, MTU: 1024})
	to := a.towards(b.qp.Endpoint())
	refused(t, a.try(addressed(message(a.sges(0, 1025)), to)), syscall.EMSGSIZE, "1025 bytes", "MTU of 1024")
	refused(t, a.try(addressed(b.access(rdma.OpWrite, 0, nil), to)), errors.ErrUnsupported, "UD", "write")
	refused(t, a.try(message(nil)), syscall.EINVAL, "needs To")
	refused(t, a.try(addressed(message(nil), b.towards(a.qp.Endpoint()))), syscall.EINVAL, "another PD")
	_, err := a.pd.NewAH(rdma.Path{})
	refused(t, err, syscall.EINVAL, "is missing")

	b.expect(1, b.sges(0, 100))
	a.post(addressed(message(a.sges(0, 3)), to))
	ok(t, to.AH.Close()) // under a request
	b.received(1, rdma.GRHSize+3)
	refused(t, a.try(addressed(message(nil), to)), rdma.ErrClosed, "AH")
}

func TestDCReachesManyTargets(t *testing.T) {
	if !offers(t, rdma.DC) {
		e := openEnd(t, deviceName)
		_, err := e.pd.NewDCT(rdma.DCTConfig{CQ: e.cq})
		refused(t, err, errors.ErrUnsupported, "DC")
		return
	}
	a := openEnd(t, deviceName).withQP(rdma.QPConfig{Type: rdma.DC})
	ok(t, a.qp.Connect(rdma.Endpoint{}))
	_, err := a.qp.PostRecv([]rdma.RecvRequest{{}})
	refused(t, err, syscall.EINVAL, "no receive queue")
	_, err = a.pd.NewDCT(rdma.DCTConfig{})
	refused(t, err, syscall.EINVAL, "CQ is missing")
	_, err = a.pd.NewDCT(rdma.DCTConfig{CQ: a.cq, GIDIndex: new(200)})
	refused(t, err, syscall.EINVAL, "GID index 200")

	var b *end
	var to *rdma.Destination
	for key := range uint64(3) {
		b = openEnd(t, peerName)
		target := own(b.pd.NewDCT(rdma.DCTConfig{CQ: b.cq, Key: 1<<40 + key, Inline: 32}))(t)
		to = a.towards(target.Endpoint())
		to.DCKey = 1<<40 + key
		_, err := target.SRQ().PostRecv([]rdma.RecvRequest{{ID: key, SGEs: b.sges(5000, 5000)}})
		ok(t, err)

		fill(a.buf[:10_000], byte(key))
		a.do(addressed(b.access(rdma.OpWrite, 0, a.sges(0, 5000)), to))
		a.do(addressed(message(a.sges(5000, 5000)), to))
		equal(t, "the target that received", b.received(key, 5000).QPN, target.Number())
		a.do(addressed(b.access(rdma.OpRead, 0, a.sges(10_000, 10_000)), to))
		sameBytes(t, a.buf[10_000:20_000], a.buf[:10_000])

		add := addressed(b.access(rdma.OpFetchAdd, 20_000, a.sges(0, 8)), to)
		add.CompareAdd = 5
		a.do(add)
		equal(t, "the sum", binary.NativeEndian.Uint64(b.buf[20_000:]), 5)
	}
	to.DCKey++
	if c := a.run(addressed(b.access(rdma.OpWrite, 30_000, a.sges(100, 8)), to)); c.Err() == nil {
		t.Fatal("a wrong DC key was accepted")
	}
	untouched(t, b.buf[30_000:])
}
