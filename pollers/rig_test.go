//go:build linux

package pollers_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestMain(m *testing.M) { testenv.Main(m) }

// moment is how long a test waits for something that must not happen.
const moment = 30 * time.Millisecond

type regions = []mr.LocalMemoryRegion

// rig is a poller and an allocator on the device under test. At cleanup it
// checks that closing the poller lets go of every region.
type rig struct {
	*testing.T
	ctx    context.Context
	dev    *rdma.Device
	pd     *rdma.PD
	poller *pollers.Poller
	memory *mr.Allocator
	made   regions
}

func newRig(t *testing.T, cfg pollers.Config) *rig {
	dev, err := rdma.Open(cmp.Or(os.Getenv("VERBENA_TEST_DEVICE"), "soft0"))
	testenv.Check(t, err)
	r := &rig{T: t, ctx: testenv.Context(t), dev: dev, memory: mr.NewAllocator(mr.AllocatorConfig{})}
	r.pd, err = dev.NewPD()
	r.check(err)
	r.poller, err = pollers.New(cfg)
	r.check(err)
	t.Cleanup(func() {
		r.check(r.poller.Close())
		for _, region := range r.made {
			_ = region.Free()
			r.check(region.Settle(r.ctx))
		}
		r.check(errors.Join(r.memory.Close(), r.pd.Close(), dev.Close()))
	})
	return r
}

func start(t *testing.T) *rig { return newRig(t, pollers.Config{}) }

func (r *rig) check(err error) {
	r.Helper()
	testenv.Check(r, err)
}

func (r *rig) iwarp() bool { return r.dev.Info().IWARP }

func (r *rig) queue(cfg rdma.QPConfig) *pollers.Queue {
	r.Helper()
	q, err := r.poller.NewQueue(r.pd, cfg)
	r.check(err)
	return q
}

func (r *rig) pair(cfg rdma.QPConfig) (a, b *pollers.Queue) {
	r.Helper()
	a, b = r.queue(cfg), r.queue(cfg)
	r.connect(a.QP(), b.QP())
	return a, b
}

func (r *rig) connect(a, b *rdma.QP) {
	r.Helper()
	if !r.iwarp() {
		r.check(errors.Join(a.Connect(b.Endpoint()), b.Connect(a.Endpoint())))
		return
	}
	addr := r.addressOf(a.Endpoint().GID)
	l, err := rdma.ListenCM(netip.AddrPortFrom(addr, 0))
	r.check(err)
	defer l.Close()
	accepted := make(chan error, 1)
	go func() {
		cm, err := l.Next(r.ctx)
		if err == nil {
			r.Cleanup(func() { cm.Close() })
			err = cm.Accept(r.ctx, b, nil)
		}
		accepted <- err
	}()
	cm, err := rdma.ResolveCM(r.ctx, addr, l.Addr())
	r.check(err)
	r.Cleanup(func() { cm.Close() })
	r.check(errors.Join(cm.Connect(r.ctx, a, nil), <-accepted))
}

// addressOf finds an iWARP port's IPv4 address. Its GID starts with its interface's MAC.
func (r *rig) addressOf(gid rdma.GID) netip.Addr {
	interfaces, err := net.Interfaces()
	r.check(err)
	for _, ifc := range interfaces {
		addrs, err := ifc.Addrs()
		r.check(err)
		for _, a := range addrs {
			addr := netip.MustParsePrefix(a.String()).Addr()
			if addr.Is4() && len(ifc.HardwareAddr) > 0 && bytes.HasPrefix(gid[:], ifc.HardwareAddr) {
				return addr
			}
		}
	}
	r.Fatalf("%v has no IPv4 address", r.dev)
	return netip.Addr{}
}

func (r *rig) alloc(n int) mr.LocalMemoryRegion {
	r.Helper()
	region, err := r.memory.Alloc(n)
	r.check(err)
	r.made = append(r.made, region)
	return region
}

// filled returns a region of each size, and the bytes that they hold together.
func (r *rig) filled(sizes ...int) (list regions, data []byte) {
	for _, n := range sizes {
		region := r.alloc(n)
		copy(region.Bytes(), testenv.Pattern(uint64(len(r.made)), n))
		list, data = append(list, region), append(data, region.Bytes()...)
	}
	return list, data
}

type exposer interface {
	Expose(mr.LocalMemoryRegion, mr.Access) (*pollers.Exposure, error)
}

func (r *rig) expose(q exposer, region mr.LocalMemoryRegion, a mr.Access) mr.RemoteMemoryRegion {
	r.Helper()
	e, err := q.Expose(region, a)
	r.check(err)
	return mr.NewRemote(e.Addr, e.Len, e.RemoteKey, a)
}

func (r *rig) want(f *pollers.Future, want pollers.Result) {
	r.Helper()
	if got, err := f.Wait(r.ctx); err != nil || got != want {
		r.Fatalf("got %+v, %v; want %+v", got, err, want)
	}
}

func (r *rig) wantBytes(f *pollers.Future, n int) {
	r.Helper()
	r.want(f, pollers.Result{Bytes: n})
}

func (r *rig) wantError(f *pollers.Future, want error) {
	r.Helper()
	if _, err := f.Wait(r.ctx); !errors.Is(err, want) || errors.Is(err, pollers.ErrInFlight) {
		r.Fatalf("got error %v, want %v", err, want)
	}
}

func (r *rig) wantFailure(f *pollers.Future) {
	r.Helper()
	if _, err := f.Wait(r.ctx); !errors.As(err, new(*rdma.CompletionError)) {
		r.Fatalf("got error %v, want a CompletionError", err)
	}
}

func (r *rig) wantData(want []byte, list ...mr.LocalMemoryRegion) {
	r.Helper()
	var got []byte
	for _, region := range list {
		got = append(got, region.Bytes()...)
	}
	if !bytes.HasPrefix(got, want) {
		r.Fatalf("the %d bytes that arrived differ from those sent", len(want))
	}
}

// exchange proves that a pair works.
func (r *rig) exchange(a, b *pollers.Queue) {
	r.Helper()
	src, data := r.filled(9)
	dst := r.alloc(9)
	received := b.Recv(r.ctx, dst)
	r.wantBytes(a.Send(r.ctx, src...), 9)
	r.wantBytes(received, 9)
	r.wantData(data, dst)
}

func (r *rig) briefly() context.Context { return testenv.Within(r, moment) }
