package faults

import (
	"flag"
	"os"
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
	check         = testenv.Check
	wantError     = testenv.WantError
	wantText      = testenv.WantText
	wantClosed    = testenv.WantClosed
	eventually    = testenv.Eventually
	newRuntime    = testenv.NewRuntime
	listen        = testenv.Listen
	compare       = testenv.Compare
	errWrongBytes = testenv.ErrWrongBytes
)

const maxNoise = 5 << 20

var noisePool = sync.OnceValue(func() []byte { return testenv.Pattern(1, maxNoise+1<<16) })

// noise returns n bytes that depend on the seed, and must not be changed.
func noise(seed, n int) []byte { return noisePool()[seed*251%(1<<16):][:n:n] }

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
