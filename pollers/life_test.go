//go:build linux

package pollers_test

import (
	"context"
	"net"
	"os"
	"sync"
	"testing"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestACallWaitsForASlot(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{RecvDepth: 1})
	first, refused, later := b.Recv(r.ctx, r.alloc(8)), r.alloc(8), r.alloc(8)
	r.wantError(b.Recv(r.briefly(), refused), context.DeadlineExceeded)
	r.check(refused.Settle(r.ctx))

	admitted := make(chan *pollers.Future)
	go func() { admitted <- b.Recv(r.ctx, later) }()
	r.wantBytes(a.Send(r.ctx, r.alloc(1)), 1)
	second := <-admitted
	r.wantBytes(a.Send(r.ctx, r.alloc(2)), 2)
	r.wantBytes(first, 1)
	r.wantBytes(second, 2)
}

func TestAnAbandonedRequestKeepsItsMemory(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	dst := r.alloc(8)
	abandoned := b.Recv(r.ctx, dst)
	_, err := abandoned.Wait(r.briefly())
	testenv.WantError(t, err, pollers.ErrInFlight)
	testenv.WantError(t, err, context.DeadlineExceeded)
	testenv.WantError(t, dst.Settle(r.briefly()), context.DeadlineExceeded)
	r.wantError(b.Send(r.briefly(), dst), context.DeadlineExceeded)

	src, data := r.filled(8)
	echo := r.alloc(8)
	echoed := a.Recv(r.ctx, echo)
	conflicting := make(chan *pollers.Future)
	go func() { conflicting <- b.Send(r.ctx, dst) }()
	r.wantBytes(a.Send(r.ctx, src...), 8)
	r.wantBytes(<-conflicting, 8)
	r.wantBytes(abandoned, 8)
	r.wantBytes(echoed, 8)
	r.wantData(data, echo)
}

func TestFreedMemoryIsHeld(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	posted, exposed := r.alloc(8), r.alloc(8)
	b.Recv(r.ctx, posted)
	e, err := b.Expose(exposed, mr.Read)
	r.check(err)
	for _, region := range (regions{posted, exposed}) {
		r.check(region.Free())
		testenv.WantError(t, region.Settle(r.briefly()), context.DeadlineExceeded)
	}
	remote := mr.NewRemote(e.Addr, e.Len, e.RemoteKey, mr.Read)
	r.wantBytes(a.Send(r.ctx), 0)
	r.check(posted.Settle(r.ctx))
	r.wantBytes(a.Read(r.ctx, remote, r.alloc(8)), 8)
	r.check(e.Close())
	r.check(exposed.Settle(r.ctx))
	r.wantFailure(a.Read(r.ctx, remote, r.alloc(8)))
}

func TestAFailureEndsEveryRequest(t *testing.T) {
	logs, seen := observer.New(zap.WarnLevel)
	r := newRig(t, pollers.Config{Logger: zap.New(logs)})
	a, b := r.pair(rdma.QPConfig{SendDepth: 1, SendSGE: 1})
	e, err := b.Expose(r.alloc(8), mr.Read)
	r.check(err)
	waiting := a.Recv(r.ctx, r.alloc(8))
	beyond, _ := r.filled(8, 8, 8, 8, 8, 8)
	r.wantFailure(a.Read(r.ctx, mr.NewRemote(e.Addr, 48, e.RemoteKey, mr.Read), beyond...))
	r.wantFailure(waiting)
	r.wantFailure(a.Send(r.ctx))
	r.wantFailure(a.Recv(r.ctx))
	if seen.Len() != 1 {
		t.Errorf("logged %v, want one failure", seen.All())
	}

	// The read failed with pieces left to post, and must have ended only once.
	a, b = r.pair(rdma.QPConfig{})
	first, second := b.Recv(r.ctx), b.Recv(r.ctx)
	r.wantBytes(a.Send(r.ctx), 0)
	r.wantBytes(first, 0)
	r.wantBytes(a.Send(r.ctx), 0)
	r.wantBytes(second, 0)
}

func TestRequestsOnADeadQueuePairResolve(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	r.check(a.QP().Fail())
	r.wantFailure(a.Recv(r.ctx, r.alloc(8)))

	r.check(b.QP().Fail())
	r.wantFailure(b.Send(r.ctx, r.alloc(8)))
}

func TestCloseResolvesEverything(t *testing.T) {
	ends := map[string]func(*rig, *pollers.Queue){
		"queue":     func(r *rig, q *pollers.Queue) { r.check(q.Close()) },
		"poller":    func(r *rig, _ *pollers.Queue) { r.check(r.poller.Close()) },
		"failed QP": func(r *rig, q *pollers.Queue) { r.check(q.QP().Fail()); r.check(q.Close()) },
		"closed QP": func(r *rig, q *pollers.Queue) { r.check(q.QP().Close()); r.check(q.Close()) },
	}
	for name, end := range ends {
		t.Run(name, func(t *testing.T) {
			r := start(t)
			q, _ := r.pair(rdma.QPConfig{RecvDepth: 2})
			buf, exposed := r.alloc(8), r.alloc(8)
			r.expose(q, exposed, mr.Write)
			posted := []*pollers.Future{q.Recv(r.ctx, buf), q.Recv(r.ctx, buf)}
			var blocked sync.WaitGroup
			for range 3 {
				blocked.Go(func() {
					if _, err := q.Recv(r.ctx, buf).Wait(r.ctx); err == nil || r.ctx.Err() != nil {
						t.Errorf("a blocked call got %v", err)
					}
				})
			}
			<-r.briefly().Done()
			end(r, q)
			blocked.Wait()
			for _, f := range posted {
				select {
				case <-f.Done():
					r.wantFailure(f)
				default:
					t.Error("a future outlived Close")
				}
			}
			r.check(buf.Settle(r.ctx))
			r.check(exposed.Free())
			r.check(exposed.Settle(r.ctx))
			r.wantError(q.Send(r.ctx, buf), net.ErrClosed)
			r.wantError(q.Recv(r.ctx), rdma.ErrClosed)
			_, err := q.Expose(buf, mr.Read)
			testenv.WantError(t, err, net.ErrClosed)
			r.check(q.Close())
		})
	}
}

func TestCloseRacesWithRequests(t *testing.T) {
	for range 5 {
		r := start(t)
		a, b := r.pair(rdma.QPConfig{SendDepth: 4, SendSGE: 1})
		remote := r.expose(b, r.alloc(64), mr.Write)
		src, _ := r.filled(8, 8, 8)
		var callers, started sync.WaitGroup
		for range 4 {
			started.Add(1)
			callers.Go(func() {
				_, err := a.Write(r.ctx, remote, src...).Wait(r.ctx)
				for started.Done(); err == nil; {
					_, err = a.Write(r.ctx, remote, src...).Wait(r.ctx)
				}
			})
		}
		started.Wait()
		callers.Go(func() { a.Close() })
		r.check(r.poller.Close())
		callers.Wait()
		r.check(r.ctx.Err())
		_, err := r.poller.NewQueue(r.pd, rdma.QPConfig{})
		testenv.WantError(t, err, net.ErrClosed)
	}
}

func TestNoDescriptorOutlivesClose(t *testing.T) {
	use := func() int {
		t.Run("use", func(t *testing.T) {
			r := start(t)
			r.exchange(r.pair(rdma.QPConfig{}))
		})
		open, err := os.ReadDir("/proc/self/fd")
		testenv.Check(t, err)
		return len(open)
	}
	if before, after := use(), use(); after > before {
		t.Errorf("%d descriptors grew to %d", before, after)
	}
}

func TestQueuesOutliveTheirDeviceAndPD(t *testing.T) {
	r := start(t)
	r.check(r.dev.Close())
	a, b := r.pair(rdma.QPConfig{})
	r.check(r.pd.Close())
	r.exchange(a, b) // nothing was registered before
	_, err := r.poller.NewQueue(r.pd, rdma.QPConfig{})
	testenv.WantError(t, err, rdma.ErrClosed)
}
