package lease

import (
	"math"
	"testing"

	"pgregory.net/rapid"
)

func TestEndedBehavesLikeASet(t *testing.T) {
	const numbers = 40
	rapid.Check(t, func(t *rapid.T) {
		var e Ended
		model := map[uint64]bool{}
		for _, n := range rapid.SliceOf(rapid.Uint64Range(0, numbers-1)).Draw(t, "ended") {
			if e.Add(n) == model[n] {
				t.Fatalf("Add(%d) is wrong", n)
			}
			model[n] = true
		}
		runs := 0
		for n := range uint64(numbers) {
			if e.Contains(n) != model[n] {
				t.Fatalf("Contains(%d) is wrong", n)
			}
			if model[n] && !model[n+1] {
				runs++
			}
		}
		if len(e.spans) != runs {
			t.Fatalf("%d runs take %d intervals", runs, len(e.spans))
		}
	})
}

func TestEndsOfTheRangeDoNotJoin(t *testing.T) {
	var e Ended
	e.Add(math.MaxUint64)
	e.Add(0)
	if len(e.spans) != 2 || e.Contains(1) {
		t.Fatal(e.spans)
	}
}

func TestTooManyGapsAreImplausible(t *testing.T) {
	var e Ended
	for n := range uint64(MaxLive + 1) {
		e.Add(2 * n)
	}
	if !e.Plausible() {
		t.Fatal("MaxLive live leases are refused")
	}
	if e.Add(2 * (MaxLive + 1)); e.Plausible() {
		t.Fatal("one more is accepted")
	}
}
