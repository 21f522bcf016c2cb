// Package perf holds the measuring loops that the benchmarks and verbena perf
// share. It uses the public API alone.
package perf

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"time"
)

// A Workload repeats one operation.
type Workload struct {
	// Do performs n operations, and returns once all have ended.
	Do func(n int) error
	// Check verifies what the operations since the last Check transferred, and
	// changes the bytes that the next ones will. It is never timed.
	Check func() error
}

// Result is one timed run.
type Result struct {
	Ops     int
	AllOps  int // from Throughput: with those of the warm-up
	Elapsed time.Duration
	Times   Histogram // of single operations; empty from Throughput
}

// Rate is operations a second.
func (r Result) Rate() float64 { return float64(r.Ops) / r.Elapsed.Seconds() }

// Mean is the run's nanoseconds for each operation.
func (r Result) Mean() float64 { return float64(r.Elapsed) / float64(r.Ops) }

// A run is preceded by a warm-up of at least this fraction of its length.
const warmUpShare = 4

// Latency times operations one after another for about d. It reads the clock
// once for each group of them and records their mean, so a group above 1 keeps
// the clock's own cost out of operations that take under a microsecond.
func Latency(w Workload, d time.Duration, group int) (Result, error) {
	if _, err := sample(w, d/warmUpShare, group); err != nil {
		return Result{}, err
	}
	if err := w.Check(); err != nil {
		return Result{}, err
	}
	r, err := sample(w, d, group)
	if err != nil {
		return Result{}, err
	}
	return r, w.Check()
}

func sample(w Workload, d time.Duration, group int) (r Result, err error) {
	for start := time.Now(); r.Ops == 0 || r.Elapsed < d; r.Ops += group {
		if err := w.Do(group); err != nil {
			return r, err
		}
		elapsed := time.Since(start)
		r.Times.Add((elapsed - r.Elapsed) / time.Duration(group))
		r.Elapsed = elapsed
	}
	return r, nil
}

// Throughput times a single Do, of a multiple of unit operations that its
// warm-up says will take about d.
func Throughput(w Workload, d time.Duration, unit int) (Result, error) {
	var warm Result
	warmOps := 0
	for n := unit; warm.Ops == 0 || warm.Elapsed < d/(2*warmUpShare); n *= 2 {
		var err error
		if warm, err = timeOnce(w, n); err != nil {
			return Result{}, err
		}
		warmOps += n
	}
	if err := w.Check(); err != nil {
		return Result{}, err
	}
	r, err := timeOnce(w, max(int(warm.Rate()*d.Seconds())/unit, 1)*unit)
	if err != nil {
		return Result{}, err
	}
	r.AllOps = warmOps + r.Ops
	return r, w.Check()
}

func timeOnce(w Workload, n int) (Result, error) {
	start := time.Now()
	err := w.Do(n)
	return Result{Ops: n, Elapsed: time.Since(start)}, err
}

// ErrCorrupt is what Check returns when the wrong bytes arrived.
var ErrCorrupt = errors.New("the bytes that arrived are not those that were sent")

// Scramble fills p with random bytes.
func Scramble(p []byte) {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], rand.Uint64())
	_, _ = rand.NewChaCha8(seed).Read(p)
}

// CheckEcho is Check for a workload that sends out and receives it as in.
func CheckEcho(out, in []byte) error {
	if !bytes.Equal(out, in) {
		return ErrCorrupt
	}
	Scramble(out)
	return nil
}
