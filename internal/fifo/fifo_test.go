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

func TestItemsKeepTheirNumbersAsTheQueueGrows(t *testing.T) {
	var q Queue[uint64]
	for n := range uint64(100) {
		if item := q.Add(); *item != 0 || q.Tail() != n+1 {
			t.Fatalf("item %d came as %d, with %d to follow", n, *item, q.Tail())
		}
		*q.Numbered(n) = n
		if n%3 == 0 {
			q.Drop()
		}
	}
	for n := q.Head(); n < q.Tail(); n++ {
		if got := *q.Numbered(n); got != n {
			t.Fatalf("item %d is %d", n, got)
		}
	}
	q.RemoveAll(func(n *uint64) bool { return *n%30 != 0 })
	if q.Len() != 2 || *q.At(0) != 60 || *q.At(1) != 90 {
		t.Fatalf("%d items are left, the first being %d; want 60 and 90", q.Len(), *q.At(0))
	}
}
