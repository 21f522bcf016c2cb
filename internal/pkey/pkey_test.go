package pkey

import (
	"slices"
	"testing"
)

func TestBothEndsComeToOnePartition(t *testing.T) {
	keys := []uint16{0, 0x8000, 1, 0x8001, 2, 0x8002}
	var tables [][]uint16
	for n := range len(keys) * len(keys) * len(keys) {
		tables = append(tables, []uint16{keys[n%6], keys[n/6%6], keys[n/36]})
	}
	for _, ours := range tables {
		for _, theirs := range tables {
			a, errA := Agree(ours, theirs)
			b, errB := Agree(theirs, ours)
			var possible, bothFull bool
			for _, p := range []uint16{1, 2} {
				x, y := Usable(ours, p), Usable(theirs, p)
				fullX, fullY := slices.Contains(x, p|0x8000), slices.Contains(y, p|0x8000)
				possible, bothFull = possible || x != nil && y != nil && (fullX || fullY), bothFull || fullX && fullY
			}
			if (errA == nil) != possible || (errB == nil) != possible || Partition(a) != Partition(b) ||
				Full(a|b) != possible || Full(a&b) != bothFull {
				t.Fatalf("%x and %x chose %x, %v and %x, %v", ours, theirs, a, errA, b, errB)
			}
		}
	}
}
