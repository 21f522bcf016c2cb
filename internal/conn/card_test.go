package conn

import (
	"cmp"
	"context"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/soft"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// verbsPair connects e to itself, and treats soft0 as it would a card.
func verbsPair(t *testing.T, e *Env) (ours, theirs *Conn) {
	e.cfg.Transports, e.cfg.Device = []wire.Transport{wire.Verbs}, soft.Name
	ours = accept(t, e, func(ctx context.Context, sock net.Conn) (err error) {
		theirs, err = e.Establish(ctx, Socket{Conn: sock, Dialer: true, Exclusive: true})
		return err
	})
	return ours, theirs
}

func TestWindowProofPasses(t *testing.T) {
	e := newEnv(t, time.Hour)
	e.cfg.Device = cmp.Or(os.Getenv("VERBENA_TEST_DEVICE"), soft.Name)
	at, err := e.choosePort(nil)
	check(t, err)
	l := &loop{at: at}
	defer l.close()
	check(t, l.open())
	check(t, l.tryWindows())
	t.Logf("they work; leases use them: %v", at.device.attr.SafeWindows) // scripts/card-report quotes this
}

func TestLeasesAreWindowsOnlyIfBindsWork(t *testing.T) {
	for name, refused := range map[string]bool{"work": false, "refused": true} {
		t.Run(name, func(t *testing.T) {
			soft.RefuseBinds.Store(refused)
			defer soft.RefuseBinds.Store(false)
			e := newEnv(t, time.Hour)
			core, logs := observer.New(zap.WarnLevel)
			e.cfg.Log = zap.New(core)
			ours, theirs := verbsPair(t, e)
			l, _ := lendTo(t, ours, alloc(t, e, 64, 1), mem.Read|mem.Write)
			if (l.own != nil) != refused {
				t.Fatalf("the lease has window %v and registration %v", l.window, l.own)
			}
			check(t, l.Revoke(patient(t)))
			wantUsable(t, ours, theirs)
			all := logs.All()
			if !refused && len(all) == 0 {
				return
			}
			if why, _ := all[0].ContextMap()["error"].(string); !refused || len(all) != 1 || !strings.Contains(why, "bind: ") {
				t.Fatalf("the log is %v", all)
			}
		})
	}
}

func TestWindowsAreTriedAgainAfterAPassingFailure(t *testing.T) {
	e := newEnv(t, time.Hour)
	e.cfg.Device = soft.Name
	at, err := e.choosePort(nil)
	check(t, err)
	down := at
	down.number = 9
	if e.try(down); at.device.hasWindows(false) {
		t.Fatal("windows that were never tried are in use")
	}
	if e.try(at); !at.device.hasWindows(true) {
		t.Fatal("windows stayed off")
	}
}

func TestWornWindowIsClosedOffTheCompletionPath(t *testing.T) {
	e := newEnv(t, time.Hour)
	m := newMock(t, e)
	l, token := lendTo(t, m.conn, alloc(t, e, 64, 1), mem.Read)
	m.conn.mu.Lock()
	worn := l.window
	worn.binds = maxBinds
	m.conn.mu.Unlock()

	m.conn.device.closingWindow.Lock() // as if the firmware were slow
	m.release(l, token)
	closedInline := worn.NextKey() == 0
	m.conn.device.closingWindow.Unlock()
	if closedInline {
		t.Error("the goroutine that polled closed the window")
	}
	eventually(t, "the window is closed", func() bool { return worn.NextKey() == 0 })
	m.conn.Lose(net.ErrClosed)
}

func TestAckTimeoutFollowsThePace(t *testing.T) {
	for pace, want := range map[time.Duration]time.Duration{
		time.Second: 67 * time.Millisecond, 2 * time.Second: 134 * time.Millisecond,
		10 * time.Second: 268 * time.Millisecond, time.Hour: 268 * time.Millisecond,
	} {
		_, c := honestPair(t, newEnv(t, pace)) // the end whose own PeerTimeout is an hour
		for _, qp := range []queuePair{c.main, c.bulk} {
			attr, err := qp.Query()
			if check(t, err); attr.Timeout.Truncate(time.Millisecond) != want || attr.Retries != 7 {
				t.Errorf("a pace of %v gives %d retries of %v, want %v", pace, attr.Retries, attr.Timeout, want)
			}
		}
	}
}

func TestTrialThatIsRepeatedForgetsNoFailure(t *testing.T) {
	e := newEnv(t, time.Hour)
	e.cfg.Device = soft.Name
	at, err := e.choosePort(nil)
	check(t, err)
	cutShort := &Findings{Unfinished: errNotBegun}
	cutShort.Failed[atomics] = os.ErrInvalid
	at.device.trial.found.Store(cutShort)
	if e.try(at); at.device.hasAtomics() || !at.device.hasWindows(false) {
		t.Fatalf("it found %+v", at.device.trial.found.Load())
	}
}
