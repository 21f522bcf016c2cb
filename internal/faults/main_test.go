package faults

import (
	"bytes"
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdma"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestMain(m *testing.M) {
	if spec := os.Getenv(childVariable); spec != "" {
		os.Exit(runChild(spec))
	}
	// These are defaults: the command line is parsed later.
	for name, value := range map[string]string{"rapid.checks": "25", "rapid.steps": "100", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	testenv.Main(m)
}

var (
	check      = testenv.Check
	wantError  = testenv.WantError
	eventually = testenv.Eventually
)

const maxNoise = 5 << 20

var noisePool = sync.OnceValue(func() []byte { return testenv.Pattern(1, maxNoise+1<<16) })

// noise returns n bytes that depend on the seed, and must not be changed.
func noise(seed, n int) []byte { return noisePool()[seed*251%(1<<16):][:n:n] }

var errWrongBytes = errors.New("wrong bytes")

func compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w: got %d, want %d, and they differ from offset %d", errWrongBytes, len(got), len(want), at)
}

func wantText(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one that mentions %q", err, text)
	}
}

func wantClosed(t testing.TB, what string, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-testenv.Context(t).Done():
		t.Fatalf("%s was not closed", what)
	}
}

func newRuntime(t testing.TB, cfg runtime.Config) *runtime.Runtime {
	t.Helper()
	rt, err := runtime.New(cfg)
	check(t, err)
	t.Cleanup(func() { _ = rt.Close() })
	return rt
}

func listen(t testing.TB, rt *runtime.Runtime) *runtime.Listener {
	t.Helper()
	l, err := rt.Listen("127.0.0.1:0")
	check(t, err)
	return l
}

func dial(t testing.TB, rt *runtime.Runtime, addr string) *runtime.Conn {
	t.Helper()
	c, err := rt.Dial(testenv.Context(t), addr)
	check(t, err)
	return c
}

func idle(s runtime.Stats) bool { return s.Conns+s.Leases+s.InFlight+s.Regions == 0 }

// wantIdle waits until rt holds nothing.
func wantIdle(t testing.TB, rt *runtime.Runtime) {
	t.Helper()
	eventually(t, "no connection, lease, request or region is left", func() bool { return idle(rt.Stats()) })
}

// wantNoMemory closes an idle runtime. That returns every slab, unless the
// runtime has lost track of memory of its own.
func wantNoMemory(t testing.TB, rt *runtime.Runtime) {
	t.Helper()
	wantIdle(t, rt)
	check(t, rt.Close())
	eventually(t, "every slab is returned", func() bool { return rt.Stats().SlabBytes == 0 })
}

func hasAtomics(t testing.TB, cfg runtime.Config) bool {
	if cfg.Device == "" {
		return true
	}
	dev, err := rdma.Open(cfg.Device)
	check(t, err)
	defer dev.Close()
	return dev.Attr().Atomics
}

// together runs subtests that mostly wait, all at once whatever -parallel says.
type together struct {
	*testing.T
	sync.WaitGroup
}

func (g *together) run(name string, test func(*testing.T)) { g.Go(func() { g.Run(name, test) }) }
