//go:build linux

package mem

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/rdma"
)

// loopback is two connected queue pairs in one Domain.
type loopback struct {
	t        *testing.T
	d        *Domain
	cq       *rdma.CQ
	from, to *rdma.QP
}

func newLoopback(t *testing.T) *loopback {
	l := &loopback{t: t, d: newDomain(t)}
	var err error
	l.cq, err = l.d.pd.Device().NewCQ(rdma.CQConfig{Depth: 16})
	check(t, err)
	t.Cleanup(func() { check(t, l.cq.Close()) })
	for _, qp := range []**rdma.QP{&l.from, &l.to} {
		*qp, err = l.d.pd.NewQP(rdma.QPConfig{SendCQ: l.cq, RecvCQ: l.cq, SendDepth: 2, RecvDepth: 2})
		check(t, err)
		t.Cleanup(func() { check(t, (*qp).Close()) })
	}
	check(t, l.from.Connect(l.to.Endpoint()))
	check(t, l.to.Connect(l.from.Endpoint()))
	return l
}

// read moves the bytes at src's address into dst, and gives the request's status.
func (l *loopback) read(dst, src Local, rkey uint32) rdma.Status {
	u := begin(l.t, dst, true)
	defer u.End()
	key, err := u.Key(l.d)
	check(l.t, err)
	_, err = l.from.PostSend([]rdma.SendRequest{{
		Op: rdma.OpRead, Flags: rdma.Signaled, RemoteAddr: src.Addr(), RemoteKey: rkey,
		SGEs: []rdma.SGE{{Addr: dst.Addr(), Len: uint32(dst.Len()), Key: key}},
	}})
	check(l.t, err)
	var done [1]rdma.Completion
	eventually(l.t, "the read completes", func() bool {
		n, err := l.cq.Poll(done[:])
		check(l.t, err)
		return n == 1
	})
	return done[0].Status
}

func TestDomainKeysWorkOnTheDevice(t *testing.T) {
	a, l := newAllocator(t, 0), newLoopback(t)
	file := mmap(t, 4096, unix.PROT_READ|unix.PROT_WRITE)
	fill(file, 9)
	check(t, unix.Mprotect(file, unix.PROT_READ))
	src := register(t, a, file)
	defer src.Free()
	lent, err := l.d.Register(file, rdma.RemoteRead)
	check(t, err)
	defer lent.Close()

	for _, dst := range []Local{alloc(t, a, 300), register(t, a, make([]byte, 300))} {
		wantEqual(t, "status", l.read(slice(t, dst, 100, 100), src, lent.RemoteKey()), rdma.Success)
		buf := dst.Bytes()
		wantEqual(t, "only the slice was written", filledWith(buf[:100], 0) && filledWith(buf[100:200], 9) && filledWith(buf[200:], 0), true)
		check(t, dst.Free())
	}
}

func TestDomainNeverOpensASlabToPeers(t *testing.T) {
	a, l := newAllocator(t, 0), newLoopback(t)
	secret, dst := alloc(t, a, 64), alloc(t, a, 64)
	defer freeAll(t, []Local{secret, dst})
	fill(secret.Bytes(), 1)
	wantEqual(t, "status", l.read(dst, secret, mustPin(t, secret, l.d).RemoteKey()), rdma.RemoteAccessError)
	wantEqual(t, "nothing arrived", filledWith(dst.Bytes(), 0), true)
}
