//go:build linux

package rdma_test

import (
	"errors"
	"math"
	"runtime"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestRemoteAccessIsChecked(t *testing.T) {
	const size = 4096
	type target struct {
		addr uint64
		key  uint32
	}
	at := func(m *rdma.MR, off int64) target { return target{m.Addr() + uint64(off), m.RemoteKey()} }
	cases := map[string]func(b *end, buf []byte, op rdma.Opcode) target{
		"a wrong key": func(b *end, buf []byte, _ rdma.Opcode) target {
			m := b.register(buf, everyone)
			return target{m.Addr(), m.RemoteKey() ^ 0x55}
		},
		"before the start": func(b *end, buf []byte, _ rdma.Opcode) target { return at(b.register(buf[1:], everyone), -1) },
		"over the end":     func(b *end, buf []byte, _ rdma.Opcode) target { return at(b.register(buf[:size-1], everyone), size-8) },
		"no right": func(b *end, buf []byte, op rdma.Opcode) target {
			needed := map[rdma.Opcode]rdma.Access{rdma.OpWrite: rdma.RemoteWrite, rdma.OpRead: rdma.RemoteRead}[op]
			return at(b.register(buf, everyone&^needed), 0)
		},
		"a closed region": func(b *end, buf []byte, _ rdma.Opcode) target {
			m := b.register(buf, everyone)
			defer func() { ok(b.t, m.Close()) }()
			return at(m, 0)
		},
		"a key from before Reregister": func(b *end, buf []byte, _ rdma.Opcode) target {
			m := b.register(buf, everyone)
			defer func() { ok(b.t, m.Reregister(nil, 0)) }()
			return at(m, 0)
		},
		"another PD": func(b *end, buf []byte, _ rdma.Opcode) target {
			other := *b
			other.pd = own(b.dev.NewPD())(b.t)
			return at(other.register(buf, everyone), 0)
		},
	}
	for name, prepare := range cases {
		for _, op := range []rdma.Opcode{rdma.OpWrite, rdma.OpRead} {
			t.Run(op.String()+" with "+name, func(t *testing.T) {
				a, b := pair(t, rdma.QPConfig{})
				buf := make([]byte, size)
				source, destination := a.buf, buf
				if op == rdma.OpRead {
					source, destination = buf, a.buf
				}
				fill(source, 1)
				where := prepare(b, buf, op)
				a.denied(rdma.SendRequest{Op: op, SGEs: a.sges(0, 8), RemoteAddr: where.addr, RemoteKey: where.key}, rdma.RemoteAccessError)
				b.breaks()
				untouched(t, destination)
			})
		}
	}
}

func TestAtomicNeedsItsOwnRight(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	b.mr = b.register(b.buf, everyone&^rdma.RemoteAtomic)
	r := b.access(rdma.OpFetchAdd, 0, a.sges(0, 8))
	r.CompareAdd = 1
	if !a.dev.Attr().Atomics {
		refused(t, a.try(r), errors.ErrUnsupported)
		return
	}
	a.denied(r, rdma.RemoteAccessError)
	untouched(t, b.buf)
}

func TestQPAccessLimitsThePeer(t *testing.T) {
	a, b := unconnected(t, rdma.QPConfig{})
	ok(t, b.qp.Init(rdma.InitAttr{Access: rdma.RemoteRead}))
	connect(a, b)
	a.settle(b)
	if a.iWARP() { // where the connection manager grants both rights
		return
	}
	fill(a.buf, 1)
	if c := a.run(b.access(rdma.OpWrite, 0, a.sges(0, 8))); c.Status != rdma.RemoteAccessError {
		a.failed(c, rdma.RemoteInvalidRequest) // devices differ
	}
	untouched(t, b.buf)
}

func TestLocalAccessIsChecked(t *testing.T) {
	cases := map[string]func(a, b *end) rdma.SendRequest{
		"a wrong key": func(a, b *end) rdma.SendRequest {
			r := b.access(rdma.OpWrite, 0, a.sges(0, 2048))
			r.SGEs[0].Key ^= 0x55
			return r
		},
		"over the end": func(a, b *end) rdma.SendRequest {
			r := b.access(rdma.OpWrite, 0, a.sges(bufSize-2048, 2048))
			r.SGEs[0].Addr++
			return r
		},
		"a closed region": func(a, b *end) rdma.SendRequest {
			defer func() { ok(a.t, a.mr.Close()) }()
			return b.access(rdma.OpWrite, 0, a.sges(0, 2048))
		},
		"a read into read-only memory": func(a, b *end) rdma.SendRequest {
			a.mr = a.register(a.buf, 0)
			return b.access(rdma.OpRead, 0, a.sges(0, 2048))
		},
	}
	for name, prepare := range cases {
		t.Run(name, func(t *testing.T) {
			a, b := pair(t, rdma.QPConfig{})
			fill(a.buf, 1)
			a.failed(a.run(prepare(a, b)), rdma.LocalProtectionError)
			a.breaks()
			untouched(t, b.buf)
			sameBytes(t, a.buf, fill(make([]byte, bufSize), 1))
		})
	}
}

// The message is too long for mlx5 to put in the completion, where the sender might not be told.
func TestReceiveTooShort(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	fill(a.buf, 1)
	b.expect(1, b.sges(0, 100))
	a.denied(message(a.sges(0, 101)), rdma.RemoteInvalidRequest)
	b.failed(b.next(), rdma.LocalLengthError)
	untouched(t, b.buf[100:])
}

func TestReceiveIntoAClosedRegion(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	fill(a.buf, 1)
	b.expect(1, b.sges(0, 100))
	ok(t, b.mr.Close())
	a.denied(message(a.sges(0, 100)), rdma.RemoteOperationError)
	b.failed(b.next(), rdma.LocalProtectionError)
	untouched(t, b.buf)
}

func TestRegisterRefusesMistakes(t *testing.T) {
	e := openEnd(t, deviceName)
	for word, access := range map[string]rdma.Access{"needs LocalWrite": rdma.RemoteWrite, "unknown bits": 1 << 15} {
		_, err := e.pd.Register(e.buf, access)
		refused(t, err, syscall.EINVAL, word, deviceName)
		refused(t, e.mr.Reregister(e.buf, access), syscall.EINVAL, word)
	}
	_, err := e.pd.Register(nil, 0)
	refused(t, err, syscall.EINVAL, "empty")
	for _, r := range [][2]int{{-1, 1}, {0, -1}, {0, bufSize + 1}, {bufSize + 1, 0}, {1, math.MaxInt}} {
		_, err := e.mr.SGE(r[0], r[1])
		refused(t, err, syscall.EINVAL, "outside")
	}
	equal(t, "the last SGE", e.sges(bufSize-1, 1)[0], rdma.SGE{Addr: e.mr.Addr() + bufSize - 1, Len: 1, Key: e.mr.LocalKey()})
}

func TestReregisterMovesARegion(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	ok(t, b.mr.Reregister(nil, 0))
	equal(t, "an empty region's key", b.mr.RemoteKey(), 0)
	_, err := b.mr.SGE(0, 1)
	refused(t, err, syscall.EINVAL)

	ok(t, b.mr.Reregister(fill(make([]byte, 100), 1), rdma.RemoteRead))
	runtime.GC() // only the region refers to those bytes
	a.do(b.access(rdma.OpRead, 0, a.sges(0, 100)))
	sameBytes(t, a.buf[:100], fill(make([]byte, 100), 1))

	ok(t, b.mr.Close())
	refused(t, b.mr.Reregister(b.buf, 0), rdma.ErrClosed)
}
