package soft

import (
	"bytes"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"os"
	"os/exec"
	"testing"

	"go.uber.org/goleak"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const childVariable = "SOFT_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		testing.Benchmark(func(b *testing.B) { serveParent(b) })
	}
	ends := socketPair() // so that the netpoller has its descriptors
	must(0, errors.Join(ends[0].Close(), ends[1].Close()))
	before := resources()
	code := m.Run()
	// Fuzzing and profiling leave descriptors of their own.
	if code == 0 && flag.Lookup("test.fuzz").Value.String()+flag.Lookup("test.cpuprofile").Value.String() == "" {
		must(0, goleak.Find())
		if after := resources(); after != before {
			panic("descriptors leaked")
		}
	}
	os.Exit(code)
}

func resources() int { return len(must(os.ReadDir("/proc/self/fd"))) }

// introduction is what two processes tell each other.
type introduction struct {
	GID      driver.GID
	QPN, Key uint32
	Addr     uint64
}

const childMemory = 4 << 20

func (e *end) connectTo(peer *introduction) {
	attr := testAttr(peer.GID, peer.QPN)
	attr.Timeout = 12
	check(e.tb, bringUp(e.qp, driver.RC, attr))
}

// serveParent opens some memory to the parent, until that ends or kills it.
func serveParent(tb testing.TB) {
	var parent introduction
	check(tb, json.NewDecoder(os.Stdin).Decode(&parent))
	e := newEnd(tb).newQP()
	e.connectTo(&parent)
	m := e.memory(childMemory)
	check(tb, json.NewEncoder(os.Stdout).Encode(introduction{GID: portGID(), QPN: e.qp.Number(), Key: m.RemoteKey(), Addr: addressOf(m.bytes)}))
	must(io.Copy(io.Discard, os.Stdin))
	os.Exit(0)
}

func TestBetweenProcesses(t *testing.T) {
	e := newEnd(t).newQP()
	own, peer := introduction{GID: portGID(), QPN: e.qp.Number()}, introduction{}
	child := exec.Command(must(os.Executable()))
	child.Env, child.Stderr = append(os.Environ(), childVariable+"=1"), os.Stderr
	in, out := must(child.StdinPipe()), must(child.StdoutPipe())
	check(t, child.Start())
	defer in.Close()
	check(t, json.NewEncoder(in).Encode(own))
	check(t, json.NewDecoder(out).Decode(&peer))
	e.connectTo(&peer)

	src, back := e.memory(childMemory).fill(1), e.memory(childMemory)
	write := driver.SendRequest{Op: driver.OpWrite, SGEs: src.all(), RemoteAddr: peer.Addr, RemoteKey: peer.Key}
	read := write
	read.Op, read.Flags, read.SGEs = driver.OpRead, driver.Signaled, back.all()
	e.post(write, read)
	if e.next(driver.Success); !bytes.Equal(src.bytes, back.bytes) {
		t.Fatal("wrong bytes came back")
	}

	check(t, child.Process.Kill())
	_ = child.Wait() // it was killed
	e.post(read)
	e.next(driver.RetriesExceeded)
}

// TestGoldenSocketName fixes how two processes find each other.
func TestGoldenSocketName(t *testing.T) {
	if got := fabricAddr(driver.GID{0: 0xfe, 1: 0x80, 15: 1}).Name; got != "@verbena/soft0/4/fe800000000000000000000000000001" {
		t.Errorf("got %q", got)
	}
}
