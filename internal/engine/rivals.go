package engine

import (
	"sync/atomic"
	"time"
)

const (
	rivalsAfterSpins = 2 // a yield that takes this many spins met a thread that computes
	rivalsRecur      = 8 // within this many times its length, another such yield is no accident
	rivalsGrowth     = 4
	spinsAmongRivals = 40 // so many of them take as long as a usual spin
	longestRivalry   = 500 * time.Millisecond
)

// rivals is the record of threads that compute on a spinner's core. Yielding to
// one costs a whole time slice of the kernel's, so a spinner then keeps its core
// for a spell. Only another yield can show that the rival has gone, so the spells grow.
type rivals struct{ until, spell atomic.Int64 }

func (r *rivals) present(now time.Duration) bool { return int64(now) < r.until.Load() }

// patience is how long to poll without result. A spinner that does not yield may
// be keeping its own peer from the core, so among rivals it soon sleeps instead.
func (r *rivals) patience(now, briefly time.Duration) time.Duration {
	if r.present(now) {
		return briefly / spinsAmongRivals
	}
	return briefly
}

// note takes the start and the end of a yield.
func (r *rivals) note(start, end, briefly time.Duration) {
	lost := end - start
	if lost < rivalsAfterSpins*briefly {
		return
	}
	spell := lost
	if start-time.Duration(r.until.Load()) < rivalsRecur*lost {
		spell = max(spell, rivalsGrowth*time.Duration(r.spell.Load()))
	}
	spell = min(spell, longestRivalry)
	r.spell.Store(int64(spell))
	r.until.Store(int64(end + spell))
}
