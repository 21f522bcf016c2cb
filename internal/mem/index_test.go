package mem

import (
	"slices"
	"testing"

	"pgregory.net/rapid"
)

func TestIndexFindsAnOverlapWheneverThereIsOne(t *testing.T) {
	fixSeed(t)
	extents := rapid.Custom(func(t *rapid.T) extent {
		start := rapid.Uint64Range(0, 200).Draw(t, "start")
		return extent{start, start + rapid.Uint64Range(0, 20).Draw(t, "length")}
	})
	rapid.Check(t, func(t *rapid.T) {
		var x index
		var held []*Use
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				held = append(held, &Use{held: extents.Draw(t, "held")})
				x.add(held[len(held)-1])
			},
			"remove": func(t *rapid.T) {
				if i := rapid.IntRange(0, 2*len(held)).Draw(t, "which"); i < len(held) {
					held[i].unindex()
					held = slices.Delete(held, i, i+1)
				}
			},
			"": func(t *rapid.T) {
				e := extents.Draw(t, "sought")
				got := x.overlapping(e)
				wantEqual(t, "found", got != nil, slices.ContainsFunc(held, func(u *Use) bool { return u.held.overlaps(e) }))
				wantEqual(t, "rightly", got == nil || got.held.overlaps(e) && slices.Contains(held, got), true)
			},
		})
	})
}

func height(u *Use) int {
	if u == nil {
		return 0
	}
	return 1 + max(height(u.left), height(u.right))
}

// Settle and the check for conflicts take as many steps as the index is high.
func TestIndexStaysShallowUnderOrderedAndEqualHolds(t *testing.T) {
	for _, stride := range []uint64{0, 64} {
		var x index
		holds := make([]Use, 30000)
		for i := range holds {
			holds[i].held = extent{uint64(i) * stride, uint64(i)*stride + 64}
			x.add(&holds[i])
		}
		if h := height(x.root); h > 100 {
			t.Errorf("%d holds, %d bytes apart, are %d deep", len(holds), stride, h)
		}
	}
}

func TestEndOfAHoldWakesOnlyThoseWhoWaitForIt(t *testing.T) {
	r := alloc(t, newAllocator(t, 0), 128)
	defer r.Free()
	head := slice(t, r, 0, 64)
	first, second := begin(t, head, true), begin(t, slice(t, r, 64, 64), true)
	done := blocked(t, r, func() error { return head.Settle(t.Context()) })
	sleepsOn := [...]chan struct{}{r.b.changed, first.ended}
	second.End()
	for _, c := range sleepsOn {
		select {
		case <-c:
			t.Error("the end of another slice's request woke the waiter")
		default:
		}
	}
	first.End()
	check(t, <-done)
}
