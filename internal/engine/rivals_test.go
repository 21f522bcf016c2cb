package engine

import (
	"testing"
	"time"
)

// timeLost plays a spinner that yields whenever it may, on a clock of its own.
func timeLost(r *rivals, from, to time.Duration, cost time.Duration) (lost time.Duration) {
	const step = 50 * time.Microsecond
	for now := from; now < to; now += step {
		if !r.present(now) {
			r.note(now, now+cost, usualSpin)
			now, lost = now+cost, lost+cost
		}
	}
	return lost
}

func TestYieldsToABusyThreadBecomeRare(t *testing.T) {
	const slice, run = 3 * time.Millisecond, 10 * time.Second
	var r rivals
	if lost := timeLost(&r, 0, run, slice); lost > run/100 {
		t.Fatalf("yields took %v of %v", lost, run)
	}
	if r.present(run + slice + longestRivalry) {
		t.Fatal("it never yields again")
	}

	// Long after, one slow yield is an accident again.
	later := 2 * run
	if r.note(later, later+slice, usualSpin); !r.present(later+slice) || r.present(later+2*slice) {
		t.Fatalf("one slow yield stopped them for %v", time.Duration(r.spell.Load()))
	}
}

func TestYieldsToAPeerGoOn(t *testing.T) {
	const peersTurn = 100 * time.Microsecond
	var r rivals
	for now := time.Duration(0); now < time.Second; now += peersTurn {
		if r.note(now, now+peersTurn, usualSpin); r.present(now + peersTurn) {
			t.Fatalf("they stopped after %v", now)
		}
	}
}

func TestSpinsAreShortOnlyAmongRivals(t *testing.T) {
	const start, slice = time.Second, 3 * time.Millisecond
	var r rivals
	r.note(start, start+slice, usualSpin)
	if got := r.patience(start+slice, usualSpin); got != 5*time.Microsecond {
		t.Errorf("beside a rival, a spin takes %v", got)
	}
	if got := r.patience(start+2*slice, usualSpin); got != usualSpin {
		t.Errorf("after the spell, a spin takes %v", got)
	}
}
