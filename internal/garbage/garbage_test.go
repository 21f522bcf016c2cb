//go:build !race

package garbage_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/garbage"
)

type verdict struct {
	testing.TB
	failed bool
}

func (v *verdict) Errorf(string, ...any) { v.failed = true }

var sink *byte

func TestCheckCountsEveryAllocation(t *testing.T) {
	const runs = 40
	for _, c := range []struct {
		name   string
		perRun int
		makes  func(call int) int
		fails  bool
	}{
		{"none", 0, func(int) int { return 0 }, false},
		{"only while warming up", 0, func(call int) int { return max(0, 50-call) }, false},
		{"39 in 40", 0, func(call int) int { return min(1, call%runs) }, true},
		{"1 in 40", 0, func(call int) int { return max(0, 1-call%runs) }, true},
		{"the one allowed", 1, func(int) int { return 1 }, false},
		{"41 in 40", 1, func(call int) int { return max(1, 2-call%runs) }, true},
	} {
		v, call := &verdict{TB: t}, 0
		garbage.Check(v, c.name, runs, c.perRun, func() {
			for range c.makes(call) {
				sink = new(byte)
			}
			call++
		})
		if v.failed != c.fails {
			t.Errorf("%s: failed is %v", c.name, v.failed)
		}
	}
}
