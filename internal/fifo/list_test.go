package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestListKeepsItsOrderAsItemsLeave(t *testing.T) {
	type item struct{ link Link[item] }
	var (
		list  List[item]
		items [8]item
		want  []*item
	)
	rng := rand.New(rand.NewPCG(1, 1))
	for range 1000 {
		it := &items[rng.IntN(len(items))]
		i := slices.Index(want, it)
		if in := it.link.In() == &list; in != (i >= 0) || it.link.Leave() != in {
			t.Fatalf("the item is at %d, and its link says %v", i, in)
		}
		if i >= 0 {
			want = slices.Delete(want, i, i+1)
		} else if rng.IntN(2) == 0 {
			list.PushFront(&it.link, it)
			want = slices.Insert(want, 0, it)
		} else {
			list.Push(&it.link, it)
			want = append(want, it)
		}
		if !slices.Equal(slices.Collect(list.All), want) || list.Empty() != (len(want) == 0) ||
			len(want) > 0 && (list.Front() != want[0] || list.Back() != want[len(want)-1]) {
			t.Fatalf("the list is not its %d items in order", len(want))
		}
	}
	for it := range list.All {
		it.link.Leave()
	}
	if list.Front() != nil || list.Back() != nil {
		t.Fatal("a loop that removed each item missed some")
	}
}
