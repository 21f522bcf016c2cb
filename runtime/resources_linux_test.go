package runtime_test

import (
	"os"
	"path/filepath"
	goruntime "runtime"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

// procField returns the number after a label in a file such as /proc/self/status.
func procField(t *testing.T, file, label string) int {
	text, _ := os.ReadFile(file) // a thread may have ended
	_, rest, found := strings.Cut(string(text), "\n"+label+":")
	if !found {
		return 0
	}
	n, err := strconv.Atoi(strings.Fields(rest)[0])
	check(t, err)
	return n
}

// held is what the process has of the kernel's. A device's objects end with its
// descriptor, and its queues and shared rings are named mappings.
type held struct{ descriptors, mappings, pinnedKiB int }

func holdings(t *testing.T) held {
	fds, err := os.ReadDir("/proc/self/fd")
	check(t, err)
	maps, err := os.ReadFile("/proc/self/maps")
	check(t, err)
	return held{
		len(fds), strings.Count(string(maps), "/memfd:") + strings.Count(string(maps), "/dev/infiniband"),
		procField(t, "/proc/self/status", "VmPin"),
	}
}

func TestNothingOutlivesClose(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		use := func(t *testing.T) {
			a, b := rdmatest.Pair(t, cfg)
			_, _, remote := share(t, b, a, make([]byte, 1<<20), mr.Write)
			src := region(t, a.Runtime, make([]byte, 1<<20))
			check(t, a.Conn.Send(testenv.Context(t), src)) // never received
			a.Conn.WriteAsync(testenv.Context(t), remote, src)
			_, err := a.Runtime.Dial(testenv.Context(t), listen(t, b.Runtime).Addr().String()) // never accepted
			check(t, err)
		}
		t.Run("libraries load", use)
		before, running := holdings(t), goleak.IgnoreCurrent()
		t.Run("again", use)
		if after := holdings(t); after != before {
			t.Errorf("the process held %+v, and now %+v", before, after)
		}
		goleak.VerifyNone(t, running)
	})
}

// wakeUps counts the times that any thread has gone to sleep or been preempted.
func wakeUps(t *testing.T) (n int) {
	threads, err := filepath.Glob("/proc/self/task/*/status")
	check(t, err)
	for _, file := range threads {
		n += procField(t, file, "voluntary_ctxt_switches") + procField(t, file, "nonvoluntary_ctxt_switches")
	}
	return n
}

func TestIdleRuntimeSleeps(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		cfg.PeerTimeout = time.Hour
		a, b := rdmatest.Pair(t, cfg)
		wantUsable(t, a, b)
		received := inBackground(func() error { _, err := b.Conn.RecvInto(testenv.Context(t), nil); return err })
		// A spinner would be running, and a millisecond timer would wake 200 times.
		eventually(t, "the process is idle", func() bool {
			before := wakeUps(t)
			time.Sleep(200 * time.Millisecond)
			stacks := make([]byte, 1<<20)
			stacks = stacks[:goruntime.Stack(stacks, true)]
			return wakeUps(t)-before < 60 && !strings.Contains(string(stacks), "engine.(*Group).spin")
		})
		check(t, a.Conn.SendBytes(testenv.Context(t), nil))
		check(t, received())
	})
}

func TestOneProcessorIsEnough(t *testing.T) {
	defer goruntime.GOMAXPROCS(goruntime.GOMAXPROCS(1))
	t.Run("messages", TestMessagesKeepTheirBoundariesAndOrder)
	t.Run("transfers", TestBatches)
	t.Run("closing", TestCloseFromBothSides)
}

func TestManyConnectionsShareQueues(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		const count = 30 // more than the first two completion queues hold
		ctx, dialer, l := testenv.Context(t), newRuntime(t, cfg), listen(t, newRuntime(t, cfg))
		var pairs [][2]*runtime.Conn
		for range count {
			a, err := dialer.Dial(ctx, l.Addr().String())
			check(t, err)
			b, err := l.Accept(ctx)
			check(t, err)
			pairs = append(pairs, [2]*runtime.Conn{a, b})
		}
		for round := range 60 {
			for i, p := range pairs {
				check(t, p[0].SendBytes(ctx, []byte{byte(i), byte(round)}))
			}
		}
		for i, p := range slices.Backward(pairs) {
			for round := range 60 {
				wantMessage(t, p[1], []byte{byte(i), byte(round)})
			}
			check(t, p[1].Close())
		}
	})
}
