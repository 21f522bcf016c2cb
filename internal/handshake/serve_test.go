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
	busy           bool // the listener is working for it, not waiting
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

func (d door) knock(busy bool) *visitor {
	v := &visitor{busy: busy, served: make(chan struct{}), ousted: make(chan struct{})}
	d.visitors <- v
	return v
}

// openDoor serves handshakes that last until they are evicted.
func openDoor(t *testing.T) door {
	d := door{visitors: make(chan *visitor), failures: make(chan error)}
	var running atomic.Int32
	result := make(chan error)
	go func() {
		result <- Serve(context.Background(), d, zap.NewNop(), func(ctx context.Context, sock net.Conn, seat *Seat) {
			defer running.Add(-1)
			if n := running.Add(1); n > MaxPending {
				t.Errorf("%d handshakes run at once", n)
			}
			v, _ := sock.(*visitor)
			if v.busy {
				seat.answered()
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
	peer := d.knock(true)
	await(t, "a peer is served", peer.served)
	oldest := d.knock(false)
	var newest *visitor
	for range MaxPending - 2 {
		newest = d.knock(false)
	}
	await(t, "a newcomer is served", d.knock(true).served)
	await(t, "the oldest stranger is evicted", oldest.ousted)
	wantStaying(t, peer)
	wantStaying(t, newest)
}

func TestRunningOutOfDescriptorsEvictsAStrangerAndGoesOn(t *testing.T) {
	d := openDoor(t)
	stranger := d.knock(false)
	await(t, "the stranger is served", stranger.served)
	time.Sleep(minGrace)
	d.failures <- &net.OpError{Op: "accept", Err: syscall.EMFILE}
	await(t, "the stranger is evicted", stranger.ousted)
	d.failures <- &net.OpError{Op: "accept", Err: syscall.ENOBUFS}
	await(t, "a peer is served", d.knock(true).served)
}

// crowd records what happens to its seats.
type crowd struct {
	strangers
	t      *testing.T
	events []string
}

func (c *crowd) arrive(name string) *Seat {
	who := &Seat{among: &c.strangers, evict: func(error) { c.events = append(c.events, name) }}
	who.await(nil)
	return who
}

func (c *crowd) wantAfter(d time.Duration, want ...string) {
	c.t.Helper()
	time.Sleep(d)
	c.events = nil
	for more := true; more; {
		more = c.evictOne()
	}
	if !slices.Equal(c.events, want) {
		c.t.Fatalf("evicted %v, want %v", c.events, want)
	}
}

func TestEachStepHasASecond(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &crowd{t: t}
		served, greeted, probing := c.arrive("served"), c.arrive("greeted"), c.arrive("probing")
		c.arrive("silent")
		c.wantAfter(time.Second - 1)
		served.answered()
		greeted.await(nil)
		probing.await(func() { c.events = append(c.events, "prodded") })
		c.wantAfter(1, "silent")
		c.wantAfter(time.Second-1, "greeted", "prodded")
		probing.await(nil)
		c.wantAfter(time.Hour, "probing")
	})
}

func TestBurstThatSlowsEveryDiallerEvictsNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &crowd{t: t}
		c.arrive("stalled")
		var burst []*Seat
		for range 300 {
			burst = append(burst, c.arrive("honest"))
		}
		for _, who := range burst {
			c.wantAfter(10 * time.Millisecond)
			who.answered()
		}
		c.wantAfter(time.Second, "stalled")
	})
}
