package handshake

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/verbena-rdma/verbena/internal/wire"
)

func TestAttemptThatHangsLeavesTimeForTheNext(t *testing.T) {
	for _, step := range []string{"hang in open", "hang in connect", "wait"} {
		for _, hanging := range []string{"dialler", "listener"} {
			t.Run(hanging+" "+step, func(t *testing.T) {
				for _, deadline := range []time.Duration{time.Millisecond, time.Second, 3 * time.Second, time.Hour} {
					synctest.Test(t, func(t *testing.T) {
						dialer, listener := newSide(1, true), newSide(2, false)
						sides := []*fakeSide{dialer, listener}
						if hanging == "listener" {
							slices.Reverse(sides)
						}
						sides[0].failAt = map[wire.Transport]string{wire.Verbs: step, wire.SHM: step}
						meetWithin(t, deadline, dialer, listener)
						for _, s := range sides {
							if s.err != nil || s.result.Transport != wire.TCP || s.took > min(deadline*3/4, 2*maxStep) {
								t.Fatalf("with %v, got %v and error %v after %v", deadline, s.result.Transport, s.err, s.took)
							}
						}
						for _, hung := range []wire.Transport{wire.Verbs, wire.SHM} {
							if _, found := dialer.DeadPaths.paths.Get(routeOf(dialer.Conn, hung, dialer.result.Peer)); !found {
								t.Fatalf("%v is not remembered, after %v", hung, dialer.result.Passed)
							}
						}
					})
				}
			})
		}
	}
}

func TestDeadPathIsRememberedForOnePeerAndForAWhile(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var dead DeadPaths
		both := []wire.Transport{wire.Verbs, wire.TCP}
		dial := func(deadline time.Duration, instance uint64, offered []wire.Transport, failAt map[wire.Transport]string) *fakeSide {
			dialer, listener := newSide(1, true), newSide(2, false)
			dialer.DeadPaths, dialer.failAt = &dead, failAt
			listener.Hello.Instance, listener.Hello.Transports = instance, offered
			meetWithin(t, deadline, dialer, listener)
			return dialer
		}
		want := func(transport wire.Transport, s *fakeSide) {
			t.Helper()
			if s.err != nil || s.result.Transport != transport {
				t.Fatalf("got %v and error %v, want %v", s.result.Transport, s.err, transport)
			}
		}
		vanishing := map[wire.Transport]string{wire.Verbs: "wait"}
		for deadline, rest := range map[time.Duration]time.Duration{time.Second: 15 * time.Second, time.Hour: 30 * time.Second} {
			want(wire.TCP, dial(deadline, 1, both, vanishing))
			time.Sleep(rest - time.Nanosecond)
			again := dial(time.Hour, 1, both, nil)
			want(wire.TCP, again)
			wantText(t, again.result.Passed[wire.Verbs], "failed recently")
			want(wire.Verbs, dial(time.Hour, 2, both, nil))
			want(wire.Verbs, dial(time.Hour, 1, both[:1], nil))
			time.Sleep(time.Nanosecond)
			want(wire.Verbs, dial(time.Hour, 1, both, nil))
		}

		// A shortage says nothing of the path.
		want(wire.TCP, dial(time.Hour, 1, both, map[wire.Transport]string{wire.Verbs: "open"}))
		want(wire.Verbs, dial(time.Hour, 1, both, nil))

		// Nor does the memory outlive a fallback that fails.
		want(wire.TCP, dial(time.Hour, 1, both, vanishing))
		wantText(t, dial(time.Hour, 1, both, map[wire.Transport]string{wire.TCP: "open"}).err, "no transport worked")
		want(wire.Verbs, dial(time.Hour, 1, both, nil))

		if s := dial(20*time.Second, 1, both[:1], vanishing); !errors.Is(s.err, context.DeadlineExceeded) || s.took != 20*time.Second {
			t.Fatalf("the only transport was given %v, and then %v", s.took, s.err)
		}
	})
}

func TestDeadPathsAreBounded(t *testing.T) {
	var dead DeadPaths
	for i := range uint64(2 * maxDeadPaths) {
		dead.remember(route{instance: i}, errPlanned, time.Hour)
		wantText(t, dead.check(route{instance: i}), errPlanned.Error())
	}
	kept := 0
	for i := range uint64(2 * maxDeadPaths) {
		if dead.check(route{instance: i}) != nil {
			kept++
		}
	}
	if kept != maxDeadPaths {
		t.Fatalf("%d paths are remembered", kept)
	}
}

func TestCrowdedListenerCutsAnHonestProbeShortAndKeepsTheDialler(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		c := &crowd{t: t}
		dialer, listener := newSide(1, true), newSide(2, false)
		listener.Seat = c.arrive("evicted")
		dialer.failAt = map[wire.Transport]string{wire.Verbs: "wait"}
		listener.failAt = dialer.failAt
		time.AfterFunc(time.Second, func() { c.evictOne() })
		meet(t, dialer, listener)
		wantText(t, dialer.result.Passed[wire.Verbs], errCrowded.Error())
		if dialer.err != nil || dialer.took != time.Second {
			t.Fatalf("got %v after %v", dialer.err, dialer.took)
		}
	})
}
