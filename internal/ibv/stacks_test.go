//go:build linux && amd64 && !noverbs && !purego

package ibv

import (
	"bytes"
	"errors"
	"io"
	"os"
	"os/exec"
	"runtime"
	"runtime/pprof"
	"sync"
	"testing"

	"github.com/ebitengine/purego"
	"golang.org/x/sys/unix"
)

func openStacks(t *testing.T) *stacks {
	t.Helper()
	s := new(stacks)
	if err := s.open(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() {
		if err := s.close(); err != nil {
			t.Error(err)
		}
	})
	return s
}

// Most of the time goes to C, so the signals of the profiler, the collector and
// the scheduler arrive there. Callers outnumber the stacks that they share.
func TestDirectCallsSurviveSignalsAndSharing(t *testing.T) {
	const size, rounds = 1 << 20, 500
	memset, err := purego.Dlsym(purego.RTLD_DEFAULT, "memset")
	if err != nil {
		t.Fatal(err)
	}
	if pprof.StartCPUProfile(io.Discard) == nil { // unless the test is being profiled already
		defer pprof.StopCPUProfile()
	}
	s := openStacks(t)
	shared := [...]*stack{s.next(), s.next()}
	var callers sync.WaitGroup
	for i := range 8 {
		memory, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
		if err != nil {
			t.Fatal(err)
		}
		callers.Go(func() {
			defer func() { _ = unix.Munmap(memory) }()
			c, start := caller{stack: shared[i%len(shared)]}, addressOf(&memory[0])
			for round := range rounds {
				got := c.call(memset, start, uintptr(byte(round)), size)
				if n := bytes.Count(memory, []byte{byte(round)}); got != start || n != size {
					t.Errorf("memset returned %#x and set %d bytes, want %#x and %d", got, n, start, size)
					return
				}
				if round%50 == i {
					runtime.GC()
				}
			}
		})
	}
	callers.Wait()
	// A call leaves its return address at the top of the stack that it ran on.
	if *at[uintptr](shared[0].top - 8) == 0 {
		t.Error("no call ran on the mapped stack")
	}
}

// Whoever sends SIGQUIT to a process that hangs, or meets a fault in a provider, needs the report.
func TestCrashInADirectCallReportsEveryGoroutine(t *testing.T) {
	const variable = "VERBENA_TEST_CRASH_IN"
	arguments := map[string][3]uintptr{"raise": {uintptr(unix.SIGQUIT)}, "memset": {8, 0, 64}}
	if name := os.Getenv(variable); name != "" {
		fn, _ := purego.Dlsym(purego.RTLD_DEFAULT, name)
		c, a := caller{stack: openStacks(t).next()}, arguments[name]
		defer func() { t.Errorf("the process went on after %v", recover()) }()
		c.call(fn, a[0], a[1], a[2])
		return
	}
	for name := range arguments {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), variable+"="+name, "GOTRACEBACK=all")
		out, err := child.CombinedOutput()
		if err == nil || !bytes.Contains(out, []byte("main.main()")) || bytes.Contains(out, []byte("went on")) {
			t.Errorf("%s: got %v, and no report of the main goroutine:\n%s", name, err, out)
		}
	}
}

func TestEveryStackEndsAtAGuard(t *testing.T) {
	s := openStacks(t)
	for i := range s.all {
		edge := s.memory[i*stackSize+guardSize-1:]
		if _, _, err := unix.Syscall(unix.SYS_GETRANDOM, addressOf(&edge[0]), 1, 0); !errors.Is(err, unix.EFAULT) {
			t.Errorf("writing below stack %d gave %v, want EFAULT", i, err)
		}
		if top := s.all[i].top; top%16 != 0 || top != addressOf(&edge[1])+stackSize-guardSize-headroom {
			t.Errorf("stack %d has its top at %#x", i, top)
		}
	}
}
