package perf

import (
	"math"
	"math/bits"
	"time"
)

// Each doubling of time is cut into 1<<precision buckets.
const precision = 8

// Histogram counts durations to within 0.2%, in memory that does not grow with
// their number. The zero value is empty.
type Histogram []uint64

// Add counts d.
func (h *Histogram) Add(d time.Duration) {
	ns := uint64(max(d, 0))
	shift := max(bits.Len64(ns)-precision-1, 0)
	bucket := shift<<precision + int(ns>>shift)
	h.reach(bucket + 1)
	(*h)[bucket]++
}

// Merge counts everything in other.
func (h *Histogram) Merge(other Histogram) {
	h.reach(len(other))
	for bucket, n := range other {
		(*h)[bucket] += n
	}
}

func (h *Histogram) reach(buckets int) {
	if missing := buckets - len(*h); missing > 0 {
		*h = append(*h, make(Histogram, missing)...)
	}
}

// Count is the number of durations.
func (h Histogram) Count() (total uint64) {
	for _, n := range h {
		total += n
	}
	return total
}

// Quantile is the least duration that the fraction q of them do not exceed, or
// 0 if there are none.
func (h Histogram) Quantile(q float64) time.Duration {
	rank := max(uint64(math.Ceil(q*float64(h.Count()))), 1)
	var seen uint64
	for bucket, n := range h {
		if seen += n; seen >= rank {
			shift := max(bucket>>precision-1, 0)
			return time.Duration(bucket-shift<<precision)<<shift + 1<<shift/2
		}
	}
	return 0
}
