package soft

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"io"
	"net"
	"os"
	"os/exec"
	"syscall"
	"testing"

	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/soft/ring"
)

const childVariable = "SOFT_TEST_CHILD"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) != "" {
		testing.Benchmark(func(b *testing.B) { serveParent(b) })
	}
	a, b := tcpPair() // so that the netpoller has its descriptors
	must(0, errors.Join(a.Close(), b.Close()))
	before := resources()
	code := m.Run()
	// Fuzzing and profiling leave descriptors of their own.
	if code == 0 && flag.Lookup("test.fuzz").Value.String()+flag.Lookup("test.cpuprofile").Value.String() == "" {
		must(0, goleak.Find())
		if after := resources(); after != before {
			panic("descriptors or mappings leaked")
		}
	}
	os.Exit(code)
}

// resources counts descriptors and shared mappings.
func resources() int {
	return len(must(os.ReadDir("/proc/self/fd"))) + bytes.Count(must(os.ReadFile("/proc/self/maps")), []byte("verbena-link"))
}

// introduction is what two processes tell each other.
type introduction struct {
	Ticket   []byte // empty on the fabric
	GID      driver.GID
	QPN, Key uint32
	Addr     uint64
}

const childMemory = 4 << 20

func (e *end) connectTo(peer *introduction) {
	if e.link == nil {
		attr := testAttr(peer.GID, peer.QPN)
		attr.Timeout = 12
		check(e.tb, bringUp(e.qp, driver.RC, attr))
	} else {
		e.connect(peer.QPN)
		e.link.Start()
	}
}

// serveParent opens some memory to the parent, until that ends or kills it.
func serveParent(tb testing.TB) {
	var parent introduction
	check(tb, json.NewDecoder(os.Stdin).Decode(&parent))
	e := newEnd(tb).newQP()
	if parent.Ticket != nil {
		e.use(must(JoinShared(context.Background(), parent.Ticket)))
	}
	e.connectTo(&parent)
	m := e.memory(childMemory)
	check(tb, json.NewEncoder(os.Stdout).Encode(introduction{GID: portGID(), QPN: e.qp.Number(), Key: m.RemoteKey(), Addr: addressOf(m.bytes)}))
	if e.link != nil {
		wait := e.sleeper()
		go func() { must(wait(make([]driver.Completion, 1))) }()
	}
	must(io.Copy(io.Discard, os.Stdin))
	os.Exit(0)
}

func TestBetweenProcesses(t *testing.T) {
	for name, share := range map[string]bool{"fabric": false, "shared": true} {
		t.Run(name, func(t *testing.T) {
			e, offer := newEnd(t).newQP(), must(OfferShared())
			closeLater(t, offer)
			own, peer := introduction{GID: portGID(), QPN: e.qp.Number()}, introduction{}
			if share {
				own.Ticket = offer.Ticket()
			}
			child := exec.Command(must(os.Executable()))
			child.Env, child.Stderr = append(os.Environ(), childVariable+"=1"), os.Stderr
			in, out := must(child.StdinPipe()), must(child.StdoutPipe())
			check(t, child.Start())
			defer in.Close()
			check(t, json.NewEncoder(in).Encode(own))
			check(t, json.NewDecoder(out).Decode(&peer))
			if share {
				e.use(must(offer.Accept(t.Context())))
			}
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
			want := driver.RetriesExceeded
			if share {
				want = driver.Flushed
			}
			e.post(read)
			e.next(want)
		})
	}
}

func TestLoansNeedTheSameProcess(t *testing.T) {
	a, b := linker(overShared).pair(t)
	src, dst := a.memory(1<<20).fill(1), b.memory(1<<20)
	for range 2 {
		a.post(access(driver.OpWrite, src, dst))
		a.next(driver.Success)
	}
	if s := sharedOf(b.link); s.borrows != (sharedOf(a.link).lent > 0) {
		t.Fatalf("loans are accepted: %v, but %d were made", s.borrows, sharedOf(a.link).lent)
	} else if s.borrows {
		s.proof++
		clear(dst.bytes)
		a.post(access(driver.OpWrite, src, dst))
		if b.poll(); s.borrows || !dst.untouched() {
			t.Fatal("another program's bytes were delivered")
		}
		if a.next(driver.Success); !bytes.Equal(src.bytes, dst.bytes) {
			t.Fatal("wrong bytes were handed over")
		}
	}
}

func TestOffers(t *testing.T) {
	offer := must(OfferShared())
	closeLater(t, offer)
	for _, bad := range [][]byte{nil, offer.Ticket()[1:], make([]byte, len(ticket{}))} {
		if _, err := JoinShared(t.Context(), bad); err == nil {
			t.Errorf("joined with %x", bad)
		}
	}

	wrongSecret := offer.Ticket()
	wrongSecret[len(wrongSecret)-1]++
	closeLater(t, must(JoinShared(t.Context(), wrongSecret)))
	c, unsealed := must(net.DialUnix("unix", nil, offer.ticket.addr())), must(unix.MemfdCreate("test", 0))
	closeLater(t, c)
	check(t, unix.Ftruncate(unsealed, int64(ring.Size)))
	_, _, err := c.WriteMsgUnix(offer.ticket.secret(), unix.UnixRights(unsealed), nil)
	check(t, errors.Join(err, unix.Close(unsealed)))
	if _, err := offer.Accept(t.Context()); err == nil {
		t.Fatal("accepted a stranger, or memory that can shrink")
	}

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	_, err = offer.Accept(ctx)
	wantErr(t, err, context.Canceled)
	_, err = JoinShared(t.Context(), offer.Ticket())
	wantErr(t, err, syscall.ECONNREFUSED)
}
