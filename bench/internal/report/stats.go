package report

import (
	"fmt"
	"math"
	"slices"
	"strconv"
)

// Spread is a median with its quartiles.
type Spread struct {
	Low, Median, High float64
}

// Summarize takes at least one value.
func Summarize(values []float64) Spread {
	sorted := slices.Sorted(slices.Values(values))
	at := func(q float64) float64 {
		whole, part := math.Modf(q * float64(len(sorted)-1))
		below := int(whole)
		return sorted[below] + part*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
	}
	return Spread{at(0.25), at(0.5), at(0.75)}
}

// Ratios divides run by run, so that whatever slowed both runs of a pair cancels out.
func Ratios(over, under []float64) Spread {
	ratios := make([]float64, len(over))
	for i := range over {
		ratios[i] = over[i] / under[i]
	}
	return Summarize(ratios)
}

func (s Spread) String() string {
	if s.Low == s.High {
		return Round(s.Median)
	}
	return fmt.Sprintf("%s (%s to %s)", Round(s.Median), Round(s.Low), Round(s.High))
}

// Round prints three significant digits, or the whole part if that has more.
func Round(v float64) string {
	decimals := 0
	if v > 0 {
		decimals = min(max(2-int(math.Floor(math.Log10(v))), 0), 4)
	}
	return strconv.FormatFloat(v, 'f', decimals, 64)
}

// Target bounds the ratio of Verbena's figure to its peer's. The zero value is no bound.
type Target struct {
	AtMost  float64 `json:",omitempty"`
	AtLeast float64 `json:",omitempty"`
}

// Margin is the factor by which a ratio beats the target: below 1, it misses.
func (t Target) Margin(ratio float64) float64 {
	if t.AtMost > 0 {
		return t.AtMost / ratio
	}
	return ratio / t.AtLeast
}

// Verdict judges by the median, and says if a quartile would judge otherwise.
func (t Target) Verdict(s Spread) string {
	if t == (Target{}) {
		return "reported"
	}
	verdict := "missed"
	if t.Margin(s.Median) >= 1 {
		verdict = "met"
	}
	if (t.Margin(s.Low) >= 1) != (t.Margin(s.High) >= 1) {
		verdict += ", within the spread"
	}
	return verdict
}

func (t Target) String() string {
	switch {
	case t.AtMost > 0:
		return fmt.Sprint("≤ ", t.AtMost)
	case t.AtLeast > 0:
		return fmt.Sprint("≥ ", t.AtLeast)
	}
	return "none"
}

// Unit is what a figure counts.
type Unit string

// The units.
const (
	Nanoseconds Unit = "ns"
	PerSecond   Unit = "/s"
	Bandwidth   Unit = "B/s"
	Bytes       Unit = "B"
	Allocations Unit = "allocations"
)

// Format prints v at a readable scale.
func (u Unit) Format(v float64) string {
	step, names := 1000.0, []string{string(u)}
	switch u {
	case Nanoseconds:
		names = append(names, "µs", "ms", "s")
	case PerSecond:
		names = append(names, "k/s", "M/s")
	case Bandwidth, Bytes:
		step, names = 1024, append(names, "Ki"+string(u), "Mi"+string(u), "Gi"+string(u))
	}
	for ; v >= step && len(names) > 1; names = names[1:] {
		v /= step
	}
	return Round(v) + " " + names[0]
}
