// Package garbage counts heap allocations for tests. testing.AllocsPerRun will
// not do, since it rounds 39 allocations in 40 runs down to none.
package garbage

import (
	"runtime"
	"runtime/debug"
	"testing"
)

// patience, times the calls that are judged, is how long a steady state may take to set in.
const patience = 16

// Check fails the test unless runs calls of f in a row make at most perRun×runs
// allocations, on all goroutines together.
//
// Pools and queues grow once, at a moment that depends on timing, so it looks for
// such a row among more calls. Garbage that is made at least once in runs calls
// is in every row.
func Check(t testing.TB, what string, runs, perRun int, f func()) {
	t.Helper()
	// A second processor has pools of its own, and a collection empties them all.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	var stats runtime.MemStats
	totals, made := make([]uint64, patience*runs), uint64(0)
	for i := range totals {
		f()
		runtime.ReadMemStats(&stats)
		if totals[i] = stats.Mallocs; i < runs {
			continue
		}
		if made = totals[i] - totals[i-runs]; made <= uint64(perRun*runs) {
			return
		}
	}
	t.Errorf("%s: %d allocations in %d runs, want at most %d; -memprofile with -memprofilerate=1 shows where", what, made, runs, perRun*runs)
}
