//go:build lab && linux && (amd64 || arm64) && !noverbs

package ibv_test

import (
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/rdma"
)

// TestMain puts testdata/standin.c in the place of libibverbs and libmlx5.
func TestMain(m *testing.M) {
	dir := must(os.MkdirTemp("", "standin"))
	defer func() { _ = os.RemoveAll(dir) }()
	library := filepath.Join(dir, "standin.so")
	cc := exec.Command("gcc", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-Bsymbolic", "-o", library,
		"-DLOG=\""+filepath.Join(dir, "log")+"\"", "-DSYSFS=\""+dir+"\"", "testdata/standin.c")
	if out, err := cc.CombinedOutput(); err != nil {
		log.Panicf("%v\n%s", err, out)
	}
	logPath = filepath.Join(dir, "log")
	check(errors.Join(
		os.Setenv("VERBENA_LIBIBVERBS", library), os.Setenv("VERBENA_LIBMLX5", library),
		os.Mkdir(filepath.Join(dir, "device"), 0o700), os.WriteFile(filepath.Join(dir, "device", "numa_node"), []byte("3\n"), 0o600),
	))
	m.Run()
}

var logPath string

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func own[T interface{ Close() error }](t testing.TB, object T) T {
	t.Cleanup(func() { check(object.Close()) })
	return object
}

// logged compares what the stand-in has noted since the last call.
func logged(t *testing.T, want ...string) {
	t.Helper()
	got := strings.TrimSpace(string(must(os.ReadFile(logPath))))
	if got != strings.Join(want, "\n") {
		t.Errorf("the library was given\n%s\nwant\n%s", got, strings.Join(want, "\n"))
	}
	check(os.Truncate(logPath, 0))
}

func openCard(t testing.TB) (*rdma.PD, *rdma.CQ) {
	check(os.WriteFile(logPath, nil, 0o600))
	dev := own(t, must(rdma.Open("")))
	return own(t, must(dev.NewPD())), own(t, must(dev.NewCQ(rdma.CQConfig{})))
}

func TestCardIsDescribed(t *testing.T) {
	pd, _ := openCard(t)
	dev := pd.Device()
	if want := (rdma.DeviceInfo{Name: "mlx5_0", GUID: 0x0102030405060708, NUMANode: 3}); dev.Info() != want || !dev.Attr().DC {
		t.Errorf("got %#v, %+v", dev.Info(), dev.Attr())
	}
	if got := fmt.Sprint(must(dev.GIDs(1))); got != "[1: fe80::1 (InfiniBand) 3: fe80::3 (InfiniBand)]" {
		t.Errorf("the GIDs are %s", got)
	}
	if port := must(dev.Port(1)); port.LinkLayer != rdma.LinkInfiniBand || port.ActiveMTU != 2048 || port.LID != 9 {
		t.Errorf("the port is %+v", port)
	}
	if _, err := dev.NewChannel(); !errors.Is(err, syscall.EMFILE) {
		t.Errorf("errno came back as %v", err)
	}
}

func connected(t testing.TB, cfg rdma.QPConfig) (*rdma.QP, *rdma.CQ) {
	pd, cq := openCard(t)
	cfg.SendCQ = cq
	qp := own(t, must(pd.NewQP(cfg)))
	check(qp.Connect(qp.Endpoint()))
	return qp, cq
}

func TestServiceLevelReachesTheCard(t *testing.T) {
	qp, cq := connected(t, rdma.QPConfig{ServiceLevel: 5, TrafficClass: 104})
	logged(t, "path lid=9 sl=5 class=104 index=1 mtu=2048")
	if path := must(qp.Query()).Path; path.ServiceLevel != 5 || path.TrafficClass != 104 {
		t.Errorf("the path is %+v", path)
	}
	must(qp.PostSend([]rdma.SendRequest{{ID: 4, Flags: rdma.Signaled}}))
	got := make([]rdma.Completion, 2)
	if n := must(cq.Poll(got)); n != 1 || got[0] != (rdma.Completion{ID: 4, QPN: 17, Op: rdma.DidWrite}) {
		t.Errorf("undefined fields got through: %#v", got[:n])
	}
}

func TestScatterIsOffWhereAMessageCouldOverrunItsReceive(t *testing.T) {
	pd, cq := openCard(t)
	srq := own(t, must(pd.NewSRQ(rdma.SRQConfig{})))
	expect := func(cfg rdma.QPConfig, want ...string) {
		t.Helper()
		cfg.SendCQ = cq
		check(must(pd.NewQP(cfg)).Close())
		logged(t, want...)
	}
	expect(rdma.QPConfig{})
	expect(rdma.QPConfig{RecvSGE: 2}, "no scatter")
	expect(rdma.QPConfig{SRQ: srq}, "no scatter")
	driver.Beneath[driver.CQ](cq).(driver.PaddingTruster).TrustPadding()
	expect(rdma.QPConfig{RecvSGE: 2})
	expect(rdma.QPConfig{SRQ: srq})
}

func TestDC(t *testing.T) {
	pd, cq := openCard(t)
	target := own(t, must(pd.NewDCT(rdma.DCTConfig{CQ: cq, Key: 0xabcdef0123, Inline: 32, GIDIndex: new(3)})))
	must(target.SRQ().PostRecv([]rdma.RecvRequest{{ID: 8, SGEs: []rdma.SGE{{}}}}))
	qp := own(t, must(pd.NewQP(rdma.QPConfig{Type: rdma.DC, SendCQ: cq, SendDepth: 9, SendSGE: 2, Inline: 16})))
	check(qp.Connect(rdma.Endpoint{}))
	logged(t, "no scatter", "target key=abcdef0123 inline=32", "path lid=9 sl=0 class=0 index=3 mtu=2048", "srq recv id=8 sges=0", "initiator ops=7f")

	region := own(t, must(pd.Register([]byte("abcdefgh"), rdma.LocalWrite)))
	parts, word := []rdma.SGE{must(region.SGE(0, 2)), must(region.SGE(5, 3))}, []rdma.SGE{must(region.SGE(0, 8))}
	reqs := []rdma.SendRequest{
		{Op: rdma.OpSend, SGEs: parts, Flags: rdma.Inline | rdma.Signaled},
		{Op: rdma.OpSendImm},
		{Op: rdma.OpWrite, SGEs: parts, Flags: rdma.Fence},
		{Op: rdma.OpWriteImm, SGEs: word},
		{Op: rdma.OpRead, SGEs: parts},
		{Op: rdma.OpFetchAdd, SGEs: word},
		{Op: rdma.OpCompareAndSwap, SGEs: word},
	}
	to := &rdma.Destination{AH: own(t, must(pd.NewAH(qp.PathTo(target.Endpoint())))), QPN: target.Number(), DCKey: 0xabcdef0123}
	for i := range reqs {
		r := &reqs[i]
		r.ID, r.To, r.RemoteKey, r.RemoteAddr, r.Imm, r.CompareAdd, r.Swap = uint64(i), to, 0x77, 1<<40, 0x1234, 1<<33, 1<<34
	}
	must(qp.PostSend(reqs))
	const address = " lid=9 dct=4242 key=abcdef0123"
	logged(t,
		"id=0 flags=2 send inline=ab inline=fgh"+address,
		"id=1 flags=0 send imm=1234"+address,
		"id=2 flags=1 write 77@10000000000 sge=2 sge=3"+address,
		"id=3 flags=0 write 77@10000000000 imm=1234 sge=8"+address,
		"id=4 flags=0 read 77@10000000000 sge=2 sge=3"+address,
		"id=5 flags=0 add 77@10000000000 200000000 sge=8"+address,
		"id=6 flags=0 swap 77@10000000000 200000000 400000000 sge=8"+address,
		"posted 7")

	// Polling frees the slots up to each signalled request: the first, and then the eighth.
	for _, room := range []int{2, 1, 7} {
		if n, err := qp.PostSend(slices.Repeat(reqs, 2)); n != room || !errors.Is(err, syscall.ENOMEM) {
			t.Errorf("a queue with room for %d took %d: %v", room, n, err)
		}
		must(cq.Poll(make([]rdma.Completion, 1)))
	}
	if strings.Contains(string(must(os.ReadFile(logPath))), "OVERFLOW") {
		t.Error("the library was given more than fits")
	}
}

// The stand-in does no work, so this is the whole cost of the binding and of package rdma.
func BenchmarkPostAndPoll(b *testing.B) {
	for _, n := range []int{1, 64} {
		b.Run(fmt.Sprint("list of ", n), func(b *testing.B) {
			qp, cq := connected(b, rdma.QPConfig{})
			reqs, got := make([]rdma.SendRequest, n), make([]rdma.Completion, 16)
			for i := range reqs {
				reqs[i].SGEs = []rdma.SGE{{Len: 64}}
			}
			reqs[n-1].Flags = rdma.Signaled
			b.ReportAllocs()
			for b.Loop() {
				must(qp.PostSend(reqs))
				must(cq.Poll(got))
			}
		})
	}
}
