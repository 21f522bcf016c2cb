//go:build linux

package rdma_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestSendOfEverySize(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	mtu := a.qp.Endpoint().MTU
	for i, n := range []int{0, 1, 63, mtu - 1, mtu, mtu + 1, bufSize} {
		clear(b.buf)
		fill(a.buf, byte(i))
		b.expect(uint64(i), b.sges(0, bufSize))
		equal(t, "the operation", a.do(message(a.sges(0, n))).Op, rdma.DidSend)
		c := b.received(uint64(i), n)
		equal(t, "the receive", c, rdma.Completion{
			ID: c.ID, Bytes: c.Bytes, QPN: b.qp.Number(), Op: rdma.DidRecv,
			SourceQPN: c.SourceQPN, SourceLID: c.SourceLID, Flags: c.Flags & rdma.WithGRH,
		})
		sameBytes(t, b.buf[:n], a.buf[:n])
		untouched(t, b.buf[n:])
	}
}

func TestEmptyListsAndMessages(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	a.post()
	n, err := b.qp.PostRecv(nil)
	ok(t, err)
	equal(t, "the number posted", n, 0)
	equal(t, "the number polled", len(a.poll(nil)), 0)

	b.expect(1, nil)
	a.do(message(nil))
	b.received(1, 0)
	a.do(b.access(rdma.OpWrite, 0, nil))
	a.settle(b)
}

func TestWriteAndRead(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	const n = 20_000
	fill(a.buf[:n], 1)
	equal(t, "the operation", a.do(b.access(rdma.OpWrite, 3, a.sges(0, n))).Op, rdma.DidWrite)
	c := a.do(b.access(rdma.OpRead, 3, a.sges(n, n)))
	equal(t, "the operation", c.Op, rdma.DidRead)
	equal(t, "the length", c.Bytes, n)
	sameBytes(t, a.buf[n:2*n], a.buf[:n])
	sameBytes(t, b.buf[3:3+n], a.buf[:n])
	untouched(t, b.buf[:3])
	untouched(t, b.buf[3+n:])
	b.quiet()
}

// twoSGEs is 1 on a device that allows no more.
func twoSGEs(t *testing.T) int {
	e, _ := pair(t, rdma.QPConfig{})
	return min(2, e.dev.Attr().MaxSGE)
}

func TestScatterGather(t *testing.T) {
	if twoSGEs(t) == 1 {
		e, _ := pair(t, rdma.QPConfig{SendSGE: 1})
		refused(t, e.try(message(e.sges(0, 4, 8, 4))), syscall.EINVAL, "SendSGE")
		return
	}
	a, b := pair(t, rdma.QPConfig{SendSGE: 4, RecvSGE: 4})
	fill(a.buf, 2)
	source := a.sges(9000, 5, 0, 0, 100, 5000, 20_000, 1)
	want := slices.Concat(a.buf[9000:9005], a.buf[100:5100], a.buf[20_000:20_001])

	b.expect(1, b.sges(30_000, 4100, 7, 0, 10, 6, 500, 2000))
	a.do(message(source))
	b.received(1, len(want))
	sameBytes(t, slices.Concat(b.buf[30_000:34_100], b.buf[10:16], b.buf[500:1400]), want)
	untouched(t, b.buf[1400:30_000])

	a.do(b.access(rdma.OpWrite, 40_000, source))
	a.settle(b)
	sameBytes(t, b.buf[40_000:][:len(want)], want)

	read := b.access(rdma.OpRead, 40_000, a.sges(50_000, 6, 30_000, 5000))
	if a.dev.Attr().MaxReadSGE < 2 {
		refused(t, a.try(read), syscall.EINVAL, "MaxReadSGE")
		return
	}
	a.do(read)
	sameBytes(t, slices.Concat(a.buf[50_000:50_006], a.buf[30_000:35_000]), want)
}

func TestLongListKeepsItsOrder(t *testing.T) {
	const n = 200
	a, b := pair(t, rdma.QPConfig{SendDepth: n, RecvDepth: n})
	fill(a.buf, 3)
	sends, recvs := make([]rdma.SendRequest, n), make([]rdma.RecvRequest, n)
	for i := range n {
		sends[i] = rdma.SendRequest{ID: uint64(i), Op: rdma.OpSend, SGEs: a.sges(i*n, i+1)}
		recvs[i] = rdma.RecvRequest{ID: uint64(i), SGEs: b.sges(i*n, n)}
	}
	sends[n-1].Flags = rdma.Signaled
	posted, err := b.qp.PostRecv(recvs)
	ok(t, err)
	equal(t, "the number posted", posted, n)
	a.post(sends...)
	for i := range n {
		b.received(uint64(i), i+1)
		sameBytes(t, b.buf[i*n:][:i+1], a.buf[i*n:][:i+1])
	}
	equal(t, "the only completion", a.next().ID, n-1)
	a.quiet()
}

func TestImmediates(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	send := rdma.SendRequest{Op: rdma.OpSendImm, SGEs: a.sges(0, 5), Imm: 0x01020304}
	write := b.access(rdma.OpWriteImm, 100, a.sges(0, 9))
	write.Imm = 0xa0b0c0d0
	if a.iWARP() {
		refused(t, a.try(send), errors.ErrUnsupported, "immediate")
		refused(t, a.try(write), errors.ErrUnsupported, "immediate")
		return
	}
	fill(a.buf, 4)
	b.expect(1, b.sges(0, 5))
	b.expect(2, nil)
	a.do(send)
	a.do(write)
	c := b.received(1, 5)
	equal(t, "the send's immediate", c.Imm, send.Imm)
	equal(t, "the flags", c.Flags&^rdma.WithGRH, rdma.WithImm)
	c = b.received(2, 9)
	equal(t, "the write's immediate", c.Imm, write.Imm)
	equal(t, "the operation", c.Op, rdma.DidRecvWriteImm)
	sameBytes(t, b.buf[100:109], a.buf[:9])
}

func TestInlineCopiesDuringThePost(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{Inline: 48, SendSGE: twoSGEs(t)})
	n := 48
	if !a.fullFeatured() {
		n = min(n, a.qp.Capacity().Inline)
	}
	want := slices.Clone(fill(a.buf[:n], 5))
	r := rdma.SendRequest{Op: rdma.OpSend, SGEs: a.sges(0, n/2, n/2, n-n/2), Flags: rdma.Inline}
	if a.qp.Capacity().SendSGE == 1 {
		r.SGEs = a.sges(0, n)
	}
	if a.iWARP() { // which has no way to stall the send
		b.expect(1, b.sges(0, 48))
	}
	a.post(r)
	clear(a.buf)
	if !a.iWARP() {
		b.expect(1, b.sges(0, 48))
	}
	b.received(1, n)
	sameBytes(t, b.buf[:n], want)

	r.SGEs = a.sges(0, a.qp.Capacity().Inline+1)
	refused(t, a.try(r), syscall.EINVAL, "Inline of")
	r.Op, r.SGEs = rdma.OpRead, a.sges(0, 1)
	refused(t, a.try(r), syscall.EINVAL, "cannot be inline")
}

func TestFenceWaitsForARead(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	const n = bufSize / 2
	fill(b.buf[:n], 6)
	write := b.access(rdma.OpWrite, n, a.sges(0, n-1))
	write.Flags = rdma.Fence
	a.post(b.access(rdma.OpRead, 0, a.sges(0, n)))
	a.do(write)
	a.settle(b)
	sameBytes(t, b.buf[n:][:n-1], b.buf[:n-1])
}

func TestManyReadsInFlight(t *testing.T) {
	const most = 200
	a, b := pair(t, rdma.QPConfig{SendDepth: most + 1})
	n := most
	if limit := a.habits().MaxPostedReads; limit > 0 {
		n = limit - 1 // settle adds one
	}
	fill(b.buf[:n*64], 7)
	for i := range n {
		a.post(b.access(rdma.OpRead, i*64, a.sges(i*64, 64)))
	}
	a.settle(b)
	sameBytes(t, a.buf, b.buf)
}

func TestAtomics(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	add := b.access(rdma.OpFetchAdd, 16, a.sges(0, 8))
	if !a.dev.Attr().Atomics {
		refused(t, a.try(add), errors.ErrUnsupported, "fetch and add")
		return
	}
	binary.NativeEndian.PutUint64(b.buf[16:], 1<<40)
	for _, step := range []struct {
		op                              rdma.Opcode
		did                             rdma.CompletionOp
		compareAdd, swap, before, after uint64
	}{
		{rdma.OpFetchAdd, rdma.DidFetchAdd, 5, 0, 1 << 40, 1<<40 + 5},
		{rdma.OpCompareAndSwap, rdma.DidCompareAndSwap, 5, 9, 1<<40 + 5, 1<<40 + 5},
		{rdma.OpCompareAndSwap, rdma.DidCompareAndSwap, 1<<40 + 5, 9, 1<<40 + 5, 9},
		{rdma.OpFetchAdd, rdma.DidFetchAdd, 1<<64 - 10, 0, 9, 1<<64 - 1},
	} {
		r := add
		r.Op, r.CompareAdd, r.Swap = step.op, step.compareAdd, step.swap
		equal(t, "the operation", a.do(r).Op, step.did)
		equal(t, "the previous value", binary.NativeEndian.Uint64(a.buf), step.before)
		equal(t, "the new value", binary.NativeEndian.Uint64(b.buf[16:]), step.after)
	}
	refused(t, a.try(b.access(rdma.OpFetchAdd, 4, a.sges(0, 8))), syscall.EINVAL, "aligned")
	refused(t, a.try(b.access(rdma.OpFetchAdd, 8, a.sges(0, 16))), syscall.EINVAL, "8 bytes")
}

func TestBadRequestStopsAListAndSparesTheQP(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	good := b.access(rdma.OpWrite, 0, a.sges(0, 1))
	good.Flags = rdma.Signaled
	tooMany := make([]rdma.SGE, a.qp.Capacity().SendSGE+1)
	for i, bad := range []struct {
		r    rdma.SendRequest
		is   error
		word string
	}{
		{rdma.SendRequest{Op: 99}, errors.ErrUnsupported, "Opcode(99)"},
		{rdma.SendRequest{Flags: 0x80}, syscall.EINVAL, "0x80"},
		{rdma.SendRequest{SGEs: tooMany}, syscall.EINVAL, "SendSGE"},
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			n, err := a.qp.PostSend([]rdma.SendRequest{good, bad.r, good})
			refused(t, err, bad.is, bad.word, "request 1 of 3")
			equal(t, "the number posted", n, 1)
		})
		ok(t, new(a.next()).Err())
	}
	a.quiet()

	n, err := b.qp.PostRecv([]rdma.RecvRequest{{ID: 1}, {SGEs: make([]rdma.SGE, b.qp.Capacity().RecvSGE+1)}})
	refused(t, err, syscall.EINVAL, "SGEs")
	equal(t, "the number posted", n, 1)
	a.do(message(nil))
	b.received(1, 0)
}
