package handshake

import (
	"context"
	"errors"
	"net"
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"go.uber.org/zap"
)

// visitor is a socket that stands for its whole handshake.
type visitor struct {
	net.Conn
	reaches        Stage
	served, ousted chan struct{}
}

func (*visitor) Close() error { return nil }

type door struct {
	net.Listener
	visitors chan *visitor
	failures chan error
}

func (d door) Accept() (net.Conn, error) {
	select {
	case v := <-d.visitors:
		return v, nil
	case err := <-d.failures:
		return nil, err
	}
}

func (d door) knock(reaches Stage) *visitor {
	v := &visitor{reaches: reaches, served: make(chan struct{}), ousted: make(chan struct{})}
	d.visitors <- v
	return v
}

// openDoor serves handshakes that last until they are evicted.
func openDoor(t *testing.T) door {
	d := door{visitors: make(chan *visitor), failures: make(chan error)}
	var running atomic.Int32
	result := make(chan error)
	go func() {
		result <- Serve(context.Background(), d, zap.NewNop(), func(ctx context.Context, sock net.Conn, reached func(Stage)) {
			defer running.Add(-1)
			if n := running.Add(1); n > MaxPending {
				t.Errorf("%d handshakes run at once", n)
			}
			v, _ := sock.(*visitor)
			for stage := Greeted; stage <= v.reaches; stage++ {
				reached(stage)
			}
			close(v.served)
			<-ctx.Done()
			close(v.ousted)
		})
	}()
	t.Cleanup(func() {
		d.failures <- errPlanned
		if err := <-result; !errors.Is(err, errPlanned) || running.Load() != 0 {
			t.Errorf("Serve gave %v, with %d handshakes running", err, running.Load())
		}
	})
	return d
}

func await(t *testing.T, what string, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-time.After(patience):
		t.Fatalf("timed out waiting until %s", what)
	}
}

func wantStaying(t *testing.T, v *visitor) {
	t.Helper()
	select {
	case <-v.ousted:
		t.Fatal("the wrong socket was evicted")
	default:
	}
}

func TestNewcomerTakesTheOldestStrangersPlace(t *testing.T) {
	d := openDoor(t)
	peer := d.knock(Offered)
	await(t, "a peer is served", peer.served)
	oldest := d.knock(accepted)
	var newest *visitor
	for range MaxPending - 2 {
		newest = d.knock(accepted)
	}
	await(t, "a newcomer is served", d.knock(Offered).served)
	await(t, "the oldest stranger is evicted", oldest.ousted)
	wantStaying(t, peer)
	wantStaying(t, newest)
}

func TestRunningOutOfDescriptorsEvictsAStrangerAndGoesOn(t *testing.T) {
	d := openDoor(t)
	stranger := d.knock(accepted)
	await(t, "the stranger is served", stranger.served)
	time.Sleep(grace)
	d.failures <- &net.OpError{Op: "accept", Err: syscall.EMFILE}
	await(t, "the stranger is evicted", stranger.ousted)
	d.failures <- &net.OpError{Op: "accept", Err: syscall.ENOBUFS}
	await(t, "a peer is served", d.knock(Offered).served)
}

func TestEachStepUpToTheOfferHasASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s strangers
		var evicted []string
		arrive := func(name string) *stranger {
			who := &stranger{evict: func(error) { evicted = append(evicted, name) }}
			s.move(who, accepted)
			return who
		}
		wantEvictedAfter := func(d time.Duration, want ...string) {
			t.Helper()
			time.Sleep(d)
			evicted = nil
			for more := true; more; {
				more = s.evictOne()
			}
			if !slices.Equal(evicted, want) {
				t.Fatalf("evicted %v, want %v", evicted, want)
			}
		}
		offered, greeted := arrive("offered"), arrive("greeted")
		arrive("silent")
		wantEvictedAfter(time.Second - 1)
		s.move(greeted, Greeted)
		s.move(offered, Greeted)
		s.move(offered, Offered)
		wantEvictedAfter(1, "silent")
		wantEvictedAfter(time.Second-1, "greeted")
		wantEvictedAfter(time.Hour)
	})
}
