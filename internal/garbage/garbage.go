// Package garbage counts heap allocations for tests. testing.AllocsPerRun will
// not do, since it rounds 39 allocations in 40 runs down to none.
package garbage

import (
	"math"
	"runtime"
	"runtime/debug"
	"testing"
)

// windows is how long a steady state may take to set in.
const windows = 8

// Check fails the test unless runs calls of f in a row make at most perRun×runs
// allocations, on all goroutines together.
//
// Pools and queues grow once, at a moment that depends on timing, so it counts
// several windows of runs calls and judges the best. Garbage that is made at
// least once in runs calls is in every window.
func Check(t testing.TB, what string, runs, perRun int, f func()) {
	t.Helper()
	// A second processor has pools of its own, and a collection empties them all.
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	f()
	fewest := math.MaxInt
	for range windows {
		if fewest = min(fewest, count(runs, f)); fewest <= perRun*runs {
			return
		}
	}
	t.Errorf("%s: %d allocations in %d runs, want at most %d; -memprofile with -memprofilerate=1 shows where", what, fewest, runs, perRun*runs)
}

func count(runs int, f func()) int {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	for range runs {
		f()
	}
	runtime.ReadMemStats(&after)
	return int(after.Mallocs - before.Mallocs)
}
