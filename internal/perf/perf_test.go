package perf

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestMain(m *testing.M) { testenv.Main(m) }

var check = testenv.Check

func TestHistogramAgreesWithSorting(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		times := rapid.SliceOfN(rapid.Int64Range(0, int64(time.Hour)), 1, 200).Draw(t, "times")
		q := rapid.Float64Range(0, 1).Draw(t, "q")
		var halves [2]Histogram
		for i, d := range times {
			halves[i%2].Add(time.Duration(d))
		}
		halves[0].Merge(halves[1])
		slices.Sort(times)
		want := float64(times[max(int(math.Ceil(q*float64(len(times))))-1, 0)])
		if got := float64(halves[0].Quantile(q)); math.Abs(got-want) > 0.002*want || halves[0].Count() != uint64(len(times)) {
			t.Fatalf("got %v of %d, want %v of %d", got, halves[0].Count(), want, len(times))
		}
	})
}

// serve runs Serve at b until the test ends, and returns its outcome.
func serve(t *testing.T, b rdmatest.End) <-chan error {
	served := make(chan error, 1)
	go func() { served <- Serve(t.Context(), b.Runtime, b.Conn) }()
	return served
}

var specs = []Spec{
	{Op: Echo, Size: 16}, {Op: Echo, Size: 100_000}, {Op: Echo, Size: 64, Bulk: 100_000},
	{Op: Echo, Size: 64, Bulk: 100_000, Reads: 3, Tick: true},
	{Op: Send, Size: 64}, {Op: Send, Size: 100_000, Depth: 3},
	{Op: Read, Size: 64}, {Op: Read, Size: 64, Depth: 3},
	{Op: Write, Size: 64}, {Op: Write, Size: 64, Depth: 3}, {Op: Write, Size: 64, Depth: 2, Batch: 5},
	{Op: Atomic, Size: 8, Depth: 3}, {Op: RPC, Size: 64}, {Op: RPC, Size: 5000, Depth: 3},
}

func TestEveryOperationRunsAndIsChecked(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		for _, spec := range specs {
			t.Run(fmt.Sprint(spec), func(t *testing.T) {
				a, b := rdmatest.Pair(t, cfg)
				served := serve(t, b)
				test, err := Open(testenv.Context(t), a.Runtime, a.Conn, spec)
				check(t, err)
				timed, err := Latency(test.Workload, time.Millisecond, spec.Unit())
				check(t, err)
				if timed.Ops == 0 || timed.Times.Count() != uint64(timed.Ops/spec.Unit()) {
					t.Errorf("%d operations left %d times", timed.Ops, timed.Times.Count())
				}
				_, err = Throughput(test.Workload, time.Millisecond, spec.Unit())
				check(t, err)
				if spec.Bulk > 0 {
					_, err = Throughput(test.Bulk, time.Millisecond, 1)
					check(t, err)
				}
				// Check has changed the bytes, and nothing has carried them since.
				if spec.Op != Atomic && spec.Op != RPC {
					testenv.WantError(t, test.Check(), ErrCorrupt)
				}
				check(t, test.Close())
				check(t, <-served)
			})
		}
	})
}

func TestWrongRepliesAreFound(t *testing.T) {
	w := Calls(Spec{Size: 64}, func(req, reply []byte) ([]byte, error) { return append(reply, req[1:]...), nil })
	_, err := Latency(w, 0, 1)
	testenv.WantError(t, err, ErrCorrupt)
	_, err = Throughput(w, 0, 1)
	testenv.WantError(t, err, ErrCorrupt)
}

func TestShare(t *testing.T) {
	for _, c := range []struct{ n, callers int }{{0, 4}, {3, 0}, {3, 8}, {100, 8}} {
		var made atomic.Int64
		check(t, Share(c.n, c.callers, func(int) error { made.Add(1); return nil }))
		if made.Load() != int64(c.n) {
			t.Errorf("%v made %d calls", c, made.Load())
		}
	}
	failure := errors.New("failure")
	testenv.WantError(t, Share(100, 8, func(caller int) error { return map[int]error{7: failure}[caller] }), failure)
}

func TestServerRefusesBadRequests(t *testing.T) {
	for request, want := range map[string]string{
		`{"Op":"write","Size":-1}`:                      "the size is -1",
		`{"Op":"write","Size":67108865}`:                "the size is",
		`{"Op":"write","Size":4096,"Batch":16385}`:      "a batch is",
		`{"Op":"read","Size":1,"Batch":2}`:              "only writes",
		`{"Op":"rpc","Size":1,"Depth":-1}`:              "the depth is",
		`{"Op":"echo","Size":1,"Bulk":1099511627776}`:   "the bulk size is",
		`{"Op":"dance","Size":1}`:                       "is unknown",
		`hello`:                                         "not verbena perf",
		`{"Op":"` + strings.Repeat("long", 1000) + `"}`: "not verbena perf",
	} {
		a, b := rdmatest.Pair(t, runtime.Config{})
		served := serve(t, b)
		check(t, a.Conn.SendBytes(testenv.Context(t), []byte(request)))
		if err := <-served; err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%.60s: got %v, want %q", request, err, want)
		}
	}
}

func TestServerThatDoesNotAnswerIsNamed(t *testing.T) {
	a, _ := rdmatest.Pair(t, testenv.Software()[0])
	_, err := Open(testenv.Within(t, 300*time.Millisecond), a.Runtime, a.Conn, specs[0])
	if err == nil || !strings.Contains(err.Error(), "verbena perf -listen") {
		t.Fatalf("got %v", err)
	}
}
