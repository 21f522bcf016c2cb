//go:build linux

package pollers_test

import (
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

const qkey = 0x1234

func (r *rig) destination(from *pollers.Queue, to rdma.Endpoint) rdma.Destination {
	r.Helper()
	ah, err := r.pd.NewAH(from.QP().PathTo(to))
	r.check(err)
	r.Cleanup(func() { ah.Close() })
	return rdma.Destination{AH: ah, QPN: to.QPN, QKey: qkey, DCKey: qkey}
}

// lacks reports whether the device is without a service, and checks that it says so.
func (r *rig) lacks(service rdma.QPType) bool {
	if !r.iwarp() && (service != rdma.DC || r.dev.Attr().DC) {
		return false
	}
	_, err := r.poller.NewQueue(r.pd, rdma.QPConfig{Type: service})
	testenv.WantError(r, err, errors.ErrUnsupported)
	return true
}

func TestUnreliableConnection(t *testing.T) {
	if r := start(t); !r.lacks(rdma.UC) {
		a, b := r.pair(rdma.QPConfig{Type: rdma.UC})
		r.wantError(a.Read(r.ctx, mr.NewRemote(8, 8, 1, mr.Read), r.alloc(8)), errors.ErrUnsupported)
		r.exchange(a, b)
	}
}

func TestDatagramsNameTheirSender(t *testing.T) {
	r := start(t)
	if r.lacks(rdma.UD) {
		return
	}
	cfg := rdma.QPConfig{Type: rdma.UD, QKey: qkey, RecvSGE: 1}
	srq, err := r.poller.NewSRQ(r.pd, rdma.UD, rdma.SRQConfig{})
	r.check(err)
	b, err := srq.NewQueue(cfg)
	r.check(err)
	a := r.queue(cfg)
	r.connect(a.QP(), b.QP())
	src, data := r.filled(100)
	dst, echo := r.alloc(100), r.alloc(100)
	received, echoed := b.Recv(r.ctx, dst), a.Recv(r.ctx, echo)

	send := pollers.Request{Op: rdma.OpSend, To: r.destination(a, b.QP().Endpoint())}
	r.wantError(a.Send(r.ctx, src...), syscall.EINVAL)
	r.wantError(a.Post(r.ctx, send, r.alloc(a.QP().Endpoint().MTU+1)), syscall.EMSGSIZE)
	r.wantBytes(a.Post(r.ctx, send, src...), 100)
	got, err := received.Wait(r.ctx)
	r.check(err)
	if sender := a.QP().Endpoint(); got.Bytes != 100 || got.From.QPN != sender.QPN || got.From.LID != sender.LID ||
		got.From.GID != b.QP().PathTo(sender).GID {
		t.Fatalf("got %+v from %v", got, sender)
	}
	r.wantBytes(b.Post(r.ctx, pollers.Request{Op: rdma.OpSend, To: r.destination(b, got.From)}, dst), 100)
	_, err = echoed.Wait(r.ctx)
	r.check(err)
	r.wantData(data, echo)
}

func TestRoutingHeaders(t *testing.T) {
	v4 := []byte{0x45, 0, 0, 0x1c, 0, 0, 0x40, 0, 0x40, 0x11, 0xb6, 0xcd, 192, 0, 2, 1, 192, 0, 2, 2}
	lookalike := netip.MustParseAddr("2001:db8::4500:1")
	v6 := append(append([]byte{0x60, 7: 0}, lookalike.AsSlice()...), make([]byte, 16)...)
	for _, c := range []struct {
		grh  []byte
		want string
	}{
		{append(make([]byte, 20, 40), v4...), "192.0.2.1"},
		{append([]byte{0x60, 19: 0}, v4...), "192.0.2.1"},
		{v6, lookalike.String()},
	} {
		if got := pollers.SourceGID(c.grh).Addr().String(); got != c.want {
			t.Errorf("% x: got %s, want %s", c.grh, got, c.want)
		}
	}
}

func TestSharedReceives(t *testing.T) {
	r := start(t)
	srq, err := r.poller.NewSRQ(r.pd, rdma.RC, rdma.SRQConfig{Depth: 3})
	r.check(err)
	if _, err := srq.NewQueue(rdma.QPConfig{Type: rdma.UD}); err == nil {
		t.Error("an SRQ for RC made a UD queue")
	}
	dst, _ := r.filled(8, 8, 8)
	received := []*pollers.Future{srq.Recv(r.ctx, dst[0]), srq.Recv(r.ctx, dst[1]), srq.Recv(r.ctx, dst[2])}
	var last *pollers.Queue
	for i := range 2 {
		r.check(last.Close())
		last, err = srq.NewQueue(rdma.QPConfig{})
		r.check(err)
		client := r.queue(rdma.QPConfig{})
		r.connect(client.QP(), last.QP())
		src, data := r.filled(8)
		r.wantBytes(client.Send(r.ctx, src...), 8)
		r.want(received[i], pollers.Result{Bytes: 8, QPN: last.QP().Number()})
		r.wantData(data, dst[i])
	}
	r.check(srq.Close())
	r.wantError(received[2], net.ErrClosed)
	r.wantError(last.Send(r.ctx), net.ErrClosed)
	_, err = srq.NewQueue(rdma.QPConfig{})
	testenv.WantError(t, err, net.ErrClosed)
}

func TestOneInitiatorReachesManyTargets(t *testing.T) {
	r := start(t)
	if r.lacks(rdma.DC) {
		_, err := r.poller.NewDCT(r.pd, rdma.DCTConfig{})
		testenv.WantError(t, err, errors.ErrUnsupported)
		return
	}
	q := r.queue(rdma.QPConfig{Type: rdma.DC})
	r.check(q.QP().Connect(rdma.Endpoint{}))
	r.wantError(q.Recv(r.ctx), errors.ErrUnsupported)
	for range 2 {
		target, err := r.poller.NewDCT(r.pd, rdma.DCTConfig{Key: qkey})
		r.check(err)
		to := r.destination(q, target.Endpoint())
		src, data := r.filled(50)
		dst, back := r.alloc(50), r.alloc(50)
		received, unused := target.Recv(r.ctx, dst), target.Recv(r.ctx, r.alloc(1))
		r.wantBytes(q.Post(r.ctx, pollers.Request{Op: rdma.OpSend, To: to}, src...), 50)
		r.wantBytes(received, 50)
		r.wantBytes(q.Post(r.ctx, pollers.Request{Op: rdma.OpRead, To: to, Remote: r.expose(target, dst, mr.Read)}, back), 50)
		r.wantData(data, back)
		r.check(target.Close())
		r.wantError(unused, net.ErrClosed)
	}
}
