//go:build card && linux && (amd64 || arm64) && !noverbs

package ibv_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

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

func openCard(t testing.TB) (*rdma.PD, *rdma.CQ) {
	dev := own(t, must(rdma.Open("mlx5_0")))
	return own(t, must(dev.NewPD())), own(t, must(dev.NewCQ(rdma.CQConfig{})))
}

func next(cq *rdma.CQ) rdma.Completion {
	var got [1]rdma.Completion
	for deadline := time.Now().Add(time.Minute); must(cq.Poll(got[:])) == 0; time.Sleep(100 * time.Microsecond) {
		if time.Now().After(deadline) {
			panic("no completion came")
		}
	}
	check(got[0].Err())
	return got[0]
}

func TestCardIsDescribed(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{NUMANode: 3, MTU: 2048}}}, func([]*simcard.Device) {
		pd, _ := openCard(t)
		dev := pd.Device()
		if info := dev.Info(); info.GUID != 0x0002c903_00000001 || info.NUMANode != 3 || !dev.Attr().DC {
			t.Errorf("got %#v, %+v", info, dev.Attr())
		}
		if got := fmt.Sprint(must(dev.GIDs(1))); got != "[0: fe80::2:c903:0:1 (InfiniBand)]" {
			t.Errorf("the GIDs are %s", got)
		}
		if port := must(dev.Port(1)); port.LinkLayer != rdma.LinkInfiniBand || port.ActiveMTU != 2048 || port.LID != 1 {
			t.Errorf("the port is %+v", port)
		}

		var limit syscall.Rlimit
		check(syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
		_, err := dev.NewChannel()
		check(syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit))
		if !errors.Is(err, syscall.EMFILE) {
			t.Errorf("errno came back as %v", err)
		}
	})
}

func connected(t testing.TB, cfg rdma.QPConfig) (*rdma.PD, *rdma.QP, *rdma.CQ) {
	pd, cq := openCard(t)
	cfg.SendCQ = cq
	qp := own(t, must(pd.NewQP(cfg)))
	check(qp.Connect(qp.Endpoint()))
	return pd, qp, cq
}

var roce = simcard.Machine{Cards: []simcard.Card{{
	Link: simcard.Ethernet, Addrs: []netip.Addr{netip.MustParseAddr("192.0.2.1"), netip.MustParseAddr("2001:db8::1")},
}}}

func TestCardIsGivenTheServiceLevel(t *testing.T) {
	simcard.Run(t, roce, func(cards []*simcard.Device) {
		_, qp, cq := connected(t, rdma.QPConfig{ServiceLevel: 5, TrafficClass: 104})
		if got := cards[0].Paths()[0]; got.ServiceLevel != 5 || got.TrafficClass != 104 || got.GIDIndex != 1 || got.MTU != 1024 {
			t.Errorf("the card was given %+v", got)
		}
		if path := must(qp.Query()).Path; path.ServiceLevel != 5 || path.TrafficClass != 104 {
			t.Errorf("the path is %+v", path)
		}

		// The receive leaves its fields in the buffer, and libmlx5 does not clear them for the write.
		must(qp.PostRecv([]rdma.RecvRequest{{}}))
		must(qp.PostSend([]rdma.SendRequest{{Op: rdma.OpSendImm, Imm: 7}, {ID: 4, Flags: rdma.Signaled}}))
		if got := next(cq); got.ServiceLevel != 5 || got.Imm != 7 {
			t.Errorf("the receive is %#v", got)
		}
		if got := next(cq); got != (rdma.Completion{ID: 4, QPN: qp.Number(), Op: rdma.DidWrite}) {
			t.Errorf("undefined fields got through: %#v", got)
		}
	})
}

// scattered reports whether a small message reaches its buffer only at the poll.
func scattered(t *testing.T, card *simcard.Device, pd *rdma.PD, cq *rdma.CQ, from *rdma.QP, to *rdma.Destination, post func([]rdma.RecvRequest) (int, error)) bool {
	buf := []byte("ab")
	region := own(t, must(pd.Register(buf, rdma.LocalWrite)))
	must(post([]rdma.RecvRequest{{SGEs: []rdma.SGE{must(region.SGE(1, 1))}}}))
	before := card.Counts().Sends
	must(from.PostSend([]rdma.SendRequest{{Op: rdma.OpSend, SGEs: []rdma.SGE{must(region.SGE(0, 1))}, To: to}}))
	for card.Counts().Sends == before {
		time.Sleep(100 * time.Microsecond)
	}
	early := string(buf)
	if next(cq); string(buf) != "aa" {
		t.Errorf("after the poll the buffer holds %q", buf)
	}
	return early == "ab"
}

func TestCardScattersOnlyWhereAMessageCannotOverrunItsReceive(t *testing.T) {
	simcard.Run(t, roce, func(cards []*simcard.Device) {
		pd, cq := openCard(t)
		srq := own(t, must(pd.NewSRQ(rdma.SRQConfig{})))
		expect := func(cfg rdma.QPConfig, want bool) {
			t.Helper()
			cfg.SendCQ = cq
			qp := own(t, must(pd.NewQP(cfg)))
			check(qp.Connect(qp.Endpoint()))
			post := qp.PostRecv
			if cfg.SRQ != nil {
				post = srq.PostRecv
			}
			if got := scattered(t, cards[0], pd, cq, qp, nil, post); got != want {
				t.Errorf("scatter is %v", got)
			}
		}
		expect(rdma.QPConfig{}, true)
		expect(rdma.QPConfig{RecvSGE: 2}, false)
		expect(rdma.QPConfig{SRQ: srq}, false)
		driver.Beneath[driver.CQ](cq).(driver.PaddingTruster).TrustPadding()
		expect(rdma.QPConfig{RecvSGE: 2}, true)
		expect(rdma.QPConfig{SRQ: srq}, true)

		if r := newDCRig(t); scattered(t, cards[0], r.pd, r.received, r.initiator, r.to, r.target.SRQ().PostRecv) {
			t.Error("scatter is on for a DC target")
		}
	})
}

type dcRig struct {
	pd             *rdma.PD
	sent, received *rdma.CQ
	initiator      *rdma.QP
	target         *rdma.DCT
	to             *rdma.Destination
}

func newDCRig(t *testing.T) (r dcRig) {
	const key = 0xabcdef0123
	r.pd, r.sent = openCard(t)
	r.received = own(t, must(r.pd.Device().NewCQ(rdma.CQConfig{})))
	r.target = own(t, must(r.pd.NewDCT(rdma.DCTConfig{CQ: r.received, Key: key, Inline: 32, GIDIndex: new(3)})))
	r.initiator = own(t, must(r.pd.NewQP(rdma.QPConfig{Type: rdma.DC, SendCQ: r.sent, SendDepth: 9, SendSGE: 2, Inline: 16, GIDIndex: new(3)})))
	check(r.initiator.Connect(rdma.Endpoint{}))
	r.to = &rdma.Destination{AH: own(t, must(r.pd.NewAH(r.initiator.PathTo(r.target.Endpoint())))), QPN: r.target.Number(), DCKey: key}
	return r
}

func TestCardTakesEveryDCRequest(t *testing.T) {
	simcard.Run(t, roce, func(cards []*simcard.Device) {
		r := newDCRig(t)
		if got := cards[0].Paths()[0]; got.QPN != r.target.Number() || got.GIDIndex != 3 {
			t.Errorf("the target was given %+v", got)
		}
		near, far := make([]byte, 40), make([]byte, 40)
		copy(near, "abcdefghABCDEFGH")
		local := own(t, must(r.pd.Register(near, rdma.LocalWrite)))
		remote := own(t, must(r.pd.Register(far, rdma.LocalWrite|rdma.RemoteRead|rdma.RemoteWrite|rdma.RemoteAtomic)))
		parts := func(at int) []rdma.SGE { return []rdma.SGE{must(local.SGE(at, 2)), must(local.SGE(at+5, 3))} }
		word := func(at int) []rdma.SGE { return []rdma.SGE{must(local.SGE(at, 8))} }
		// An empty SGE would mean 2 GiB to the card, on an SRQ.
		must(r.target.SRQ().PostRecv([]rdma.RecvRequest{{SGEs: []rdma.SGE{must(remote.SGE(0, 8))}}, {SGEs: []rdma.SGE{{}}}, {}}))

		reqs := []rdma.SendRequest{
			{Op: rdma.OpSend, SGEs: parts(8), Flags: rdma.Inline},
			{Op: rdma.OpSendImm, Imm: 0x1234},
			{Op: rdma.OpWriteImm, Imm: 0x5678, SGEs: word(0), RemoteAddr: 8},
			{Op: rdma.OpRead, SGEs: parts(16), RemoteAddr: 8},
			{Op: rdma.OpWrite, SGEs: parts(16), RemoteAddr: 16, Flags: rdma.Fence}, // what was read
			{Op: rdma.OpFetchAdd, SGEs: word(24), RemoteAddr: 24, CompareAdd: 1 << 33},
			{Op: rdma.OpCompareAndSwap, SGEs: word(32), RemoteAddr: 24, CompareAdd: 1 << 33, Swap: 1 << 34, Flags: rdma.Signaled},
		}
		for i := range reqs {
			q := &reqs[i]
			q.ID, q.To, q.RemoteKey, q.RemoteAddr = uint64(i), r.to, remote.RemoteKey(), remote.Addr()+q.RemoteAddr
		}
		cards[0].Stall()
		must(r.initiator.PostSend(reqs))
		clear(near[8:16]) // what was inline has been copied
		cards[0].Up()

		if got := next(r.sent); got.ID != 6 {
			t.Errorf("the first completion is %v", got)
		}
		for _, want := range []rdma.Completion{{Bytes: 5}, {Imm: 0x1234}, {Bytes: 8, Imm: 0x5678}} {
			if got := next(r.received); got.Bytes != want.Bytes || got.Imm != want.Imm {
				t.Errorf("received %#v, want %#v", got, want)
			}
		}
		if got := string(far[:21]); got != "ABFGH\x00\x00\x00abcdefghabcde" {
			t.Errorf("the target holds %q", got)
		}
		if fetched, left := binary.NativeEndian.Uint64(near[32:]), binary.NativeEndian.Uint64(far[24:]); fetched != 1<<33 || left != 1<<34 {
			t.Errorf("the swap fetched %#x and left %#x", fetched, left)
		}
	})
}

// libmlx5 loses a whole batch if one request does not fit, so the binding counts the slots.
func TestCardIsNotGivenMoreDCRequestsThanFit(t *testing.T) {
	simcard.Run(t, roce, func(cards []*simcard.Device) {
		r := newDCRig(t)
		depth := r.initiator.Capacity().SendDepth
		reqs := slices.Repeat([]rdma.SendRequest{{To: r.to}}, 2*depth)
		reqs[0].Flags, reqs[7].Flags = rdma.Signaled, rdma.Signaled
		// Polling frees the slots up to each signalled request: the first, and then the eighth.
		for _, room := range []int{depth, 1, 7} {
			if n, err := r.initiator.PostSend(reqs); n != room || !errors.Is(err, syscall.ENOMEM) {
				t.Fatalf("a queue with room for %d took %d: %v", room, n, err)
			}
			next(r.sent)
		}
		next(r.sent)
		if got := cards[0].Counts().Writes; got != uint64(depth+1+7) {
			t.Errorf("the card did %d writes, not %d", got, depth+1+7)
		}
	})
}

// This is the cost of the binding and of package rdma, with libmlx5's and the card's:
//
//	go build -o /tmp/simcard ./internal/simcard/run
//	go test -tags card -exec '/tmp/simcard -spin' -run - -bench PostAndPoll ./internal/ibv
func BenchmarkPostAndPoll(b *testing.B) {
	for _, n := range []int{1, 64} {
		b.Run(fmt.Sprint("list of ", n), func(b *testing.B) {
			pd, qp, cq := connected(b, rdma.QPConfig{})
			region := own(b, must(pd.Register(make([]byte, 128), rdma.LocalWrite|rdma.RemoteWrite)))
			write := rdma.SendRequest{SGEs: []rdma.SGE{must(region.SGE(64, 64))}, RemoteAddr: region.Addr(), RemoteKey: region.RemoteKey()}
			reqs, got := slices.Repeat([]rdma.SendRequest{write}, n), make([]rdma.Completion, 16)
			reqs[n-1].Flags = rdma.Signaled
			b.ReportAllocs()
			for b.Loop() {
				must(qp.PostSend(reqs))
				for must(cq.Poll(got)) == 0 {
					continue
				}
				check(got[0].Err())
			}
		})
	}
}
