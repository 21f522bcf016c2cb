package soft

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	patience    = 20 * time.Second
	everyAccess = remoteAccess | driver.LocalWrite | driver.WindowBind
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantErr(tb testing.TB, err, want error) {
	tb.Helper()
	if !errors.Is(err, want) {
		tb.Fatalf("got error %v, want %v", err, want)
	}
}

func closeLater(tb testing.TB, c interface{ Close() error }) {
	tb.Helper()
	tb.Cleanup(func() { check(tb, c.Close()) })
}

// end is one side of a connection, on a device of its own.
type end struct {
	tb      testing.TB
	dev     driver.Device
	pd      driver.PD
	channel driver.Channel
	cq      driver.CQ
	qp      driver.QP
	peer    *end
	gid     driver.GID // by which it names its peer
	polled  []driver.Completion
}

var testCapacity = driver.Capacity{SendDepth: 128, RecvDepth: 128, SendSGE: 16, RecvSGE: 16, Inline: maxInline}

func newEnd(tb testing.TB) *end {
	tb.Helper()
	e := &end{tb: tb, dev: must(Open()), gid: portGID()}
	closeLater(tb, e.dev)
	e.pd, e.channel = must(e.dev.NewPD()), must(e.dev.NewChannel())
	closeLater(tb, e.channel)
	e.cq = must(e.dev.NewCQ(maxCQDepth, e.channel))
	closeLater(tb, e.cq)
	return e
}

// another returns an end with the same device and completion queue.
func (e *end) another() *end {
	return &end{tb: e.tb, dev: e.dev, pd: e.pd, channel: e.channel, cq: e.cq, gid: e.gid}
}

func (e *end) newQP() *end {
	e.qp = must(e.pd.NewQP(driver.QPConfig{SendCQ: e.cq, RecvCQ: e.cq, Capacity: testCapacity}))
	e.tb.Cleanup(e.closeQP)
	return e
}

func (e *end) closeQP() {
	if e.qp != nil {
		check(e.tb, e.qp.Close())
		e.qp = nil
	}
}

func testAttr(gid driver.GID, qpn uint32) driver.QPAttr {
	const nearWrap = 1<<24 - 3
	return driver.QPAttr{
		Access: remoteAccess, Port: 1, Path: driver.Path{Port: 1, Global: true, GID: gid}, MTU: portMTU,
		DestQPN: qpn, RecvPSN: nearWrap, SendPSN: nearWrap, MaxReadsIssued: 16, MaxReadsServed: 16,
		MinRNRTimer: 1, Timeout: 8, Retries: 7, RNRRetries: retryForever, QKey: 7,
	}
}

func bringUp(qp driver.QP, t driver.QPType, attr driver.QPAttr) error {
	masks := []driver.AttrMask{toInit[t], toRTR[t]}
	if t != driver.DCTarget {
		masks = append(masks, toRTS[t])
	}
	for i, mask := range masks {
		attr.State = driver.StateInit + driver.QPState(i)
		if err := qp.Modify(&attr, mask|driver.AttrState); err != nil {
			return err
		}
	}
	return nil
}

func (e *end) connect(qpn uint32) {
	check(e.tb, bringUp(e.qp, driver.RC, testAttr(e.gid, qpn)))
}

// connectEnds gives a and b a queue pair each.
func connectEnds(a, b *end) (*end, *end) {
	a.newQP().peer, b.newQP().peer = b, a
	a.connect(b.qp.Number())
	b.connect(a.qp.Number())
	return a, b
}

func pair(tb testing.TB) (a, b *end) {
	tb.Helper()
	return connectEnds(newEnd(tb), newEnd(tb))
}

// meet gives e a peer with a new GID, as though it had dialled out and accepted in.
func (e *end) meet(out, in *net.UnixConn) {
	var gid driver.GID
	binary.NativeEndian.PutUint64(gid[:], rand.Uint64())
	e.gid = gid
	together(func() {
		d, _ := e.dev.(*device)
		must(0, d.join())
		fabric.network.addLink(gid, out)
		fabric.network.run(in, func() { answerRequests(in, gid) })
	})
}

func socketPair() (ends [2]*net.UnixConn) {
	for i, fd := range must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)) {
		f := os.NewFile(uintptr(fd), "link")
		ends[i], _ = must(net.FileConn(f)).(*net.UnixConn)
		must(0, f.Close())
	}
	return ends
}

// socketEnds are connected as two processes would be.
func socketEnds(tb testing.TB) (a, b *end) {
	tb.Helper()
	a, b = newEnd(tb), newEnd(tb)
	there, back := socketPair(), socketPair()
	a.meet(there[0], back[1])
	b.meet(back[0], there[1])
	return connectEnds(a, b)
}

func eachPath(t *testing.T, test func(t *testing.T, a, b *end)) {
	t.Helper()
	for name, ends := range map[string]func(testing.TB) (a, b *end){"loop": pair, "socket": socketEnds} {
		t.Run(name, func(t *testing.T) {
			a, b := ends(t)
			test(t, a, b)
		})
	}
}

// together runs f with the fabric's lock held, so that nothing moves until it returns.
func together(f func()) {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	f()
}

var emptySend = driver.SendRequest{Op: driver.OpSend, Flags: driver.Signaled}

type memory struct {
	driver.MR
	bytes []byte
}

func (e *end) register(n int, access driver.Access) *memory {
	m := &memory{bytes: make([]byte, n)}
	m.MR = must(e.pd.Register(m.bytes, access))
	e.tb.Cleanup(func() { check(e.tb, m.close()) })
	return m
}

func (e *end) memory(n int) *memory { return e.register(n, everyAccess) }

func (m *memory) close() error {
	if m.MR == nil {
		return nil
	}
	mr := m.MR
	m.MR = nil
	return mr.Close()
}

func (m *memory) fill(seed byte) *memory {
	must(rand.NewChaCha8([32]byte{seed}).Read(m.bytes))
	return m
}

func (m *memory) sge(off, n int) driver.SGE {
	return driver.SGE{Addr: addressOf(m.bytes) + uint64(off), Len: uint32(n), Key: m.LocalKey()}
}

func (m *memory) all() []driver.SGE { return []driver.SGE{m.sge(0, len(m.bytes))} }

func (m *memory) untouched() bool { return bytes.Count(m.bytes, []byte{0}) == len(m.bytes) }

func send(src *memory) driver.SendRequest {
	return driver.SendRequest{Op: driver.OpSend, Flags: driver.Signaled, SGEs: src.all()}
}

func access(op driver.Opcode, local, remote *memory) driver.SendRequest {
	return driver.SendRequest{
		Op: op, Flags: driver.Signaled, SGEs: local.all(), RemoteAddr: addressOf(remote.bytes), RemoteKey: remote.RemoteKey(),
	}
}

func (e *end) post(reqs ...driver.SendRequest) { must(e.qp.PostSend(reqs)) }

func (e *end) receive(sges ...driver.SGE) { must(e.qp.PostRecv([]driver.RecvRequest{{SGEs: sges}})) }

func (e *end) poll() {
	var into [16]driver.Completion
	e.polled = append(e.polled, into[:must(e.cq.Poll(into[:]))]...)
}

// until polls until done holds.
func (e *end) until(what string, done func() bool) {
	e.tb.Helper()
	for start := time.Now(); !done(); runtime.Gosched() {
		e.poll()
		if waited := time.Since(start); waited > patience {
			e.tb.Fatalf("gave up waiting for %s", what)
		} else if waited > time.Millisecond {
			time.Sleep(time.Microsecond)
		}
	}
}

// next returns the next completion, which must have that status.
func (e *end) next(status driver.Status) driver.Completion {
	e.tb.Helper()
	e.until("a completion", func() bool { return len(e.polled) > 0 })
	c := e.polled[0]
	e.polled = e.polled[1:]
	if c.Status != status {
		e.tb.Fatalf("got %+v, want status %d", c, status)
	}
	return c
}

// quiet polls for a moment, in which nothing may complete.
func (e *end) quiet() {
	e.tb.Helper()
	start := time.Now()
	e.until("time to pass", func() bool { return time.Since(start) > 5*time.Millisecond })
	if len(e.polled) > 0 {
		e.tb.Fatalf("unexpected completions %+v", e.polled)
	}
}

func (e *end) state() driver.QPState { return must(e.qp.Query()).State }

func readable(fd int) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0); err == nil {
			return n > 0
		}
	}
}

// sleeper returns a function that takes completions as a runtime does: asleep
// in Go's netpoller, which is edge-triggered, whenever there are none.
func (e *end) sleeper() func(into []driver.Completion) (int, error) {
	f := os.NewFile(uintptr(must(unix.Dup(e.channel.FD()))), "channel")
	closeLater(e.tb, f)
	raw := must(f.SyscallConn())
	return func(into []driver.Completion) (n int, err error) {
		if n, err = e.cq.Poll(into); n > 0 || err != nil {
			return n, err
		}
		if err := f.SetDeadline(time.Now().Add(patience)); err != nil {
			return 0, err
		}
		err = raw.Read(func(uintptr) bool {
			e.drainEvents()
			check(e.tb, e.cq.Arm(false))
			n = must(e.cq.Poll(into))
			return n > 0
		})
		return n, err
	}
}

func (e *end) drainEvents() (n int) {
	for ; ; n++ {
		if _, err := e.channel.NextEvent(); errors.Is(err, syscall.EAGAIN) {
			return n
		}
	}
}
