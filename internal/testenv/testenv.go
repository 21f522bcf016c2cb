// Package testenv holds what the tests of the runtime and the packages above it share.
//
// They run on tcp, shm and verbs on soft0, or on verbs alone if VERBENA_TEST_DEVICE
// names a device of the kernel's. They then fail if it is missing.
package testenv

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

// Patience bounds any wait that should end. It is long because the lab is slow.
const Patience = time.Minute

// Device returns the kernel device that the tests were asked to use, or "".
func Device() string {
	if d := os.Getenv("VERBENA_TEST_DEVICE"); d != "soft0" {
		return d
	}
	return ""
}

// Configs returns a config for each transport under test.
func Configs() []runtime.Config {
	if d := Device(); d != "" {
		return []runtime.Config{{Transports: []runtime.Transport{runtime.Verbs}, Device: d}}
	}
	return append(Software(), SoftVerbs())
}

// Software returns a config for each transport that has no verbs beneath it.
func Software() []runtime.Config {
	return []runtime.Config{{Transports: []runtime.Transport{runtime.TCP}}, {Transports: []runtime.Transport{runtime.SHM}}}
}

// SoftVerbs returns the config that runs a card's code on the software device.
func SoftVerbs() runtime.Config {
	return runtime.Config{Transports: []runtime.Transport{runtime.Verbs}, Device: "soft0"}
}

// Each runs test once for each of Configs.
func Each(t *testing.T, test func(t *testing.T, cfg runtime.Config)) { each(t, Configs(), test) }

// EachSoftware runs test once for each of Software.
func EachSoftware(t *testing.T, test func(t *testing.T, cfg runtime.Config)) {
	each(t, Software(), test)
}

func each(t *testing.T, configs []runtime.Config, test func(*testing.T, runtime.Config)) {
	for _, cfg := range configs {
		t.Run(string(cfg.Transports[0]), func(t *testing.T) { test(t, cfg) })
	}
}

// Main runs a package's tests, and fails if they leave a goroutine behind.
// Those that were running before, such as the default pool of ants, do not count.
func Main(m *testing.M) {
	goleak.VerifyTestMain(m, goleak.IgnoreCurrent())
}

// Context ends with the test, or after Patience.
func Context(t testing.TB) context.Context { return Within(t, Patience) }

// Within returns a context that ends after d.
func Within(t testing.TB, d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), d)
	t.Cleanup(cancel)
	return ctx
}

// Check stops the test at an error.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// WantError stops the test unless err matches want.
func WantError(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// WantText stops the test unless err mentions every one of parts.
func WantText(t testing.TB, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if err == nil || !strings.Contains(err.Error(), part) {
			t.Fatalf("got error %v, want one that mentions %q", err, part)
		}
	}
}

// WantClosed stops the test unless c is closed within Patience.
func WantClosed(t testing.TB, what string, c <-chan struct{}) {
	t.Helper()
	select {
	case <-c:
	case <-Context(t).Done():
		t.Fatalf("%s was not closed", what)
	}
}

// Eventually stops the test unless cond becomes true within Patience.
func Eventually(t testing.TB, what string, cond func() bool) {
	t.Helper()
	for deadline := time.Now().Add(Patience); !cond(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("timed out waiting until %s", what)
		}
	}
}

// Pattern returns n bytes that depend on the seed.
func Pattern(seed uint64, n int) []byte {
	b := make([]byte, 0, n+8)
	for rng := rand.NewPCG(seed, 0); len(b) < n; {
		b = binary.LittleEndian.AppendUint64(b, rng.Uint64())
	}
	return b[:n:n]
}

// ErrWrongBytes is what the errors of Compare match.
var ErrWrongBytes = errors.New("wrong bytes")

// Compare says where got first differs from want, if it does.
func Compare(got, want []byte) error {
	if bytes.Equal(got, want) {
		return nil
	}
	at := 0
	for at < min(len(got), len(want)) && got[at] == want[at] {
		at++
	}
	return fmt.Errorf("%w: got %d, want %d, and they differ from offset %d", ErrWrongBytes, len(got), len(want), at)
}

// Region returns a copy of data in rt's memory, which is freed when the test ends.
func Region(t testing.TB, rt *runtime.Runtime, data []byte) mr.LocalMemoryRegion {
	t.Helper()
	r, err := rt.Alloc(len(data))
	Check(t, err)
	t.Cleanup(func() { _ = r.Free() })
	copy(r.Bytes(), data)
	return r
}

// NewRuntime returns a runtime that is closed when the test ends.
func NewRuntime(t testing.TB, cfg runtime.Config) *runtime.Runtime {
	t.Helper()
	rt, err := runtime.New(cfg)
	Check(t, err)
	t.Cleanup(func() { _ = rt.Close() })
	return rt
}

// Listen listens on a free loopback port.
func Listen(t testing.TB, rt *runtime.Runtime) *runtime.Listener {
	t.Helper()
	l, err := rt.Listen("127.0.0.1:0")
	Check(t, err)
	return l
}

// Sockets returns the two ends of a new socket connection, which the caller closes.
func Sockets(t testing.TB, network, addr string) (near, far net.Conn) {
	t.Helper()
	l, err := net.Listen(network, addr)
	Check(t, err)
	defer l.Close()
	near, err = net.Dial(network, l.Addr().String())
	Check(t, err)
	far, err = l.Accept()
	Check(t, err)
	return near, far
}
