package fifo

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestQueueBehavesLikeASlice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var q Queue[int]
		var model []int
		for next, op := range rapid.SliceOfN(rapid.IntRange(0, 40), 0, 200).Draw(t, "ops") {
			if op >= len(model) || op%2 == 1 {
				q.Push(next)
				model = append(model, next)
			} else {
				if at := q.Index(func(v *int) bool { return *v == model[op] }); at != op || q.Remove(op) != model[op] {
					t.Fatalf("item %d is wrong, or at %d", op, at)
				}
				model = slices.Delete(model, op, op+1)
			}
		}
		for _, want := range model {
			if got := q.Pop(); got != want {
				t.Fatalf("popped %d, want %d", got, want)
			}
		}
		if q.Len() != 0 {
			t.Fatalf("%d items are left", q.Len())
		}
	})
}
