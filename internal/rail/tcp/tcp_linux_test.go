package tcp

import (
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/rail/railtest"
	"github.com/verbena-rdma/verbena/internal/rail/software"
)

type header = software.Header

// mocked returns a rail whose peer is the test.
func (k kind) mocked(t testing.TB) (*railtest.End, net.Conn) {
	near, far := k.sockets(t)
	t.Cleanup(func() { _ = far.Close() })
	check(t, far.SetDeadline(time.Now().Add(railtest.Patience)))
	return railtest.Start(t, open(t, software.NewHubs(k.mode), near, k.exclusive)), far
}

func each(t *testing.T, test func(*testing.T, kind)) {
	for _, k := range kinds {
		t.Run(k.name, func(t *testing.T) {
			t.Parallel()
			test(t, k)
		})
	}
}

func packets(hs ...header) (b []byte) {
	for _, h := range hs {
		b = append(h.Append(b), railtest.Pattern(9, min(h.Payload(), 100))...)
	}
	return b
}

func expect(t *testing.T, c net.Conn, want []byte) {
	t.Helper()
	got := make([]byte, len(want))
	_, err := io.ReadFull(c, got)
	check(t, err)
	railtest.Same(t, "the stream", got, want)
}

func TestGoldenBytes(t *testing.T) {
	e, peer := kinds[0].mocked(t)
	at := railtest.Place{Addr: 0x1000, Key: 5}
	e.Send(0x0102, []byte("hi"))
	e.Write(at, e.Memory([]byte("abc")))
	e.Read(at, e.Memory(make([]byte, 9)))
	e.Atomic(rail.CompareAndSwap, at, 1, 2)
	const zeros, place = "\x00\x00\x00\x00\x00\x00\x00", "\x05\x00\x00\x00\x00\x10\x00\x00\x00\x00\x00\x00"
	expect(t, peer, []byte("\x01\x02\x00\x00\x00\x00\x00\x00\x02\x01\x00\x00\x00\x00\x00\x00hi"+
		"\x03\x03\x00\x00"+place+"abc"+"\x07\x09\x00\x00"+place+
		"\x08"+zeros+"\x02"+zeros+"\x08"+zeros+"\x01"+zeros+"\x09\x00\x00\x00"+place))
}

func TestPeerThatBreaksTheProtocolIsLost(t *testing.T) {
	read := func(e *railtest.End) { e.Read(railtest.Place{}, e.Memory(make([]byte, 8))) }
	for name, c := range map[string]struct {
		setUp func(*railtest.End)
		sent  header
		want  string
	}{
		"no kind":           {nil, header{}, "impossible"},
		"unknown kind":      {nil, header{Kind: software.Probe + 1}, "impossible"},
		"long packet":       {nil, header{Kind: software.Write, Len: software.MaxPiece + 1}, "impossible"},
		"long frame":        {nil, header{Kind: software.Frame, Len: maxFrame + 1}, "too long"},
		"unasked message":   {nil, header{Kind: software.MessageEnd}, "not asked for"},
		"unasked data":      {nil, header{Kind: software.Data, Len: 1}, "not asked for"},
		"unasked ack":       {nil, header{Kind: software.Ack, Word: 1}, "acknowledged"},
		"unasked probe ack": {nil, header{Kind: software.Ack, Key: 1}, "acknowledged"},
		"too much data":     {read, header{Kind: software.Data, Len: 9}, "not asked for"},
		"value for a read":  {read, header{Kind: software.Value}, "not asked for"},
		"skip for nothing":  {read, header{Kind: software.Skip}, "not asked for"},
		"data for an atomic": {
			func(e *railtest.End) { e.Atomic(rail.FetchAdd, railtest.Place{}, 1) }, header{Kind: software.Data}, "not asked for",
		},
		"long message": {
			func(e *railtest.End) { e.Receive(&railtest.Op{}, e.Memory(make([]byte, 8))) }, header{Kind: software.MessageEnd, Len: 9}, "not asked for",
		},
	} {
		t.Run(name, func(t *testing.T) {
			for _, k := range []kind{kinds[0], kinds[3]} {
				e, peer := k.mocked(t)
				if c.setUp != nil {
					c.setUp(e)
				}
				_, err := peer.Write(packets(c.sent, header{Kind: software.Frame}))
				check(t, err)
				if err := e.AwaitLoss(); !strings.Contains(err.Error(), c.want) {
					t.Errorf("lost with %v", err)
				}
				if e.Close(); len(e.Frames) > 0 {
					t.Error("a later frame was handed out")
				}
			}
		})
	}
}

// cramped has a socket that takes little, and a peer that reads only when the test does.
var cramped = kind{"cramped", engine.Adaptive, func(t testing.TB) (near, far net.Conn) {
	near, far = unixSockets(t)
	check(t, near.(*net.UnixConn).SetWriteBuffer(4<<10))
	return near, far
}, true}

func TestAckOfBytesThatAreStillLentIsABreach(t *testing.T) {
	e, peer := cramped.mocked(t)
	write := e.Write(railtest.Place{}, e.Memory(make([]byte, 100<<10)))
	_, err := peer.Write(packets(header{Kind: software.Ack, Word: 1}))
	check(t, err)
	if err := e.AwaitLoss(); write.Ended || !strings.Contains(err.Error(), "acknowledged") {
		t.Errorf("lost with %v", err)
	}
}

func TestPeerThatReadsNoAnswersIsLost(t *testing.T) {
	e, peer := cramped.mocked(t)
	at := e.Expose(mem.Read, e.Memory(make([]byte, 64<<10))).Place()
	_, err := peer.Write(packets(slices.Repeat([]header{{Kind: software.Read, Len: 64 << 10, Key: at.Key, Word: at.Addr}}, 300)...))
	check(t, err)
	if err := e.AwaitLoss(); !strings.Contains(err.Error(), "too many") {
		t.Errorf("lost with %v", err)
	}
}

func TestWithdrawnMemoryIsLeftAlone(t *testing.T) {
	const size = 100 << 10
	for _, kind := range []software.Kind{software.Read, software.WriteEnd} {
		e, peer := cramped.mocked(t)
		m := e.Memory(make([]byte, size))
		exposed := e.Expose(mem.Read|mem.Write, m)
		_, err := peer.Write(packets(header{Kind: kind, Len: size, Key: exposed.Place().Key, Word: exposed.Place().Addr}))
		check(t, err)
		e.Await("the request is heard", func() bool { n, _ := e.Rail.Heard(); return n > 0 })
		e.Do(func() {
			exposed.Kind = rail.Withdraw
			e.Rail.Post(&exposed.Op)
		})
		if err := e.AwaitLoss(); !strings.Contains(err.Error(), "given back") {
			t.Errorf("lost with %v", err)
		}
		secret := slices.Repeat([]byte{0xff}, size)
		copy(m.Bytes(), secret)
		_, err = peer.Write(make([]byte, 1000))
		check(t, err)
		e.Close()
		if sent, _ := io.ReadAll(peer); slices.Contains(sent, 0xff) {
			t.Error("the peer got bytes from after the withdrawal")
		}
		railtest.Same(t, "the memory", m.Bytes(), secret)
	}
}

func TestKeyThatWasReadMayGoWhileALaterAnswerWaits(t *testing.T) {
	const small, large = 30_000, 200_000
	e, peer := cramped.mocked(t)
	first, second := e.Expose(mem.Read, e.Memory(railtest.Pattern(1, small))), e.Expose(mem.Read, e.Memory(railtest.Pattern(2, large)))
	_, err := peer.Write(packets(
		header{Kind: software.Read, Len: small, Key: first.Place().Key, Word: first.Place().Addr},
		header{Kind: software.Read, Len: large, Key: second.Place().Key, Word: second.Place().Addr}))
	check(t, err)
	expect(t, peer, append(header{Kind: software.Data, Len: small}.Append(nil), railtest.Pattern(1, small)...))
	e.Withdraw(first)
	expect(t, peer, append(header{Kind: software.Data, Len: large}.Append(nil), railtest.Pattern(2, large)...))
}

func TestFullSocketKeepsFramesAndWritesInOrder(t *testing.T) {
	e, peer := cramped.mocked(t)
	var want []byte
	for i, n := range []int{maxFrame, 10, directSize, 200 << 10, 0, maxFrame, 40 << 10, 3, 100 << 10, maxFrame - 1} {
		body := railtest.Pattern(i, n)
		if n > maxFrame {
			e.Write(railtest.Place{}, e.Memory(body))
			want = header{Kind: software.WriteEnd, Len: n}.Append(want)
		} else {
			e.Send(7, body)
			want = frameHeader(7, body).Append(want)
		}
		want = append(want, body...)
	}
	expect(t, peer, want)
}

// The peer reads all that comes, as its kernel would, and answers probes only when it says so.
func TestBulkAfterAFrameWaitsForItsProbes(t *testing.T) {
	const size = 16 * software.Piece
	e, peer := cramped.mocked(t)
	at := e.Expose(mem.Read, e.Memory(make([]byte, size))).Place()
	say := func(hs ...header) {
		_, err := peer.Write(packets(hs...))
		check(t, err)
	}
	next := func() header {
		var b [headerSize]byte
		_, err := io.ReadFull(peer, b[:])
		check(t, err)
		h := software.ParseHeader(b[:])
		_, err = io.CopyN(io.Discard, peer, int64(h.Payload()))
		check(t, err)
		return h
	}
	say(slices.Repeat([]header{{Kind: software.Read, Len: software.Piece, Key: at.Key, Word: at.Addr}}, size/software.Piece)...)
	e.Await("the reads are heard", func() bool { n, _ := e.Rail.Heard(); return n == size/software.Piece*headerSize })
	e.Send(1, []byte{1})
	for next().Kind != software.Frame {
	}
	if data, probe := next(), next(); data.Kind != software.Data || probe != (header{Kind: 15}) {
		t.Fatalf("got %+v and %+v, want a piece and its probe", data, probe)
	}
	e.Send(2, []byte{2})
	if h := next(); h.Word != 2 {
		t.Fatalf("got %+v, want the second frame, with no more bulk ahead of it", h)
	}
	say(header{Kind: software.Ack, Key: 1}, header{Kind: software.Probe})
	for want := []software.Kind{software.Ack, software.Data, software.Probe}; len(want) > 0; {
		h := next()
		if h.Kind == software.Ack && h.Key != 1 {
			t.Fatalf("got %+v for one probe", h)
		}
		want = slices.DeleteFunc(want, func(k software.Kind) bool { return k == h.Kind })
	}
}

func TestInputMayArriveByteByByte(t *testing.T) {
	each(t, func(t *testing.T, k kind) {
		e, peer := k.mocked(t)
		m := e.Memory(make([]byte, 20))
		at := e.Expose(mem.Write, m).Place()
		sent := packets(header{Kind: software.WriteEnd, Len: 20, Key: at.Key, Word: at.Addr}, header{Kind: software.Frame, Len: 5, Word: 3})
		for i := range sent {
			_, err := peer.Write(sent[i : i+1])
			check(t, err)
			e.Await("a byte is heard", func() bool { n, _ := e.Rail.Heard(); return int(n) > i })
			if _, midway := e.Heard(); midway != (i >= headerSize+20 && i < len(sent)-1) {
				t.Fatalf("after byte %d, midway is %v", i, midway)
			}
		}
		e.Expect(3, railtest.Pattern(9, 5))
		railtest.Same(t, "the memory", m.Bytes(), railtest.Pattern(9, 20))
		expect(t, peer, packets(header{Kind: software.Ack, Word: 1}))
	})
}

func TestHeldOutputGoesWithoutAPoll(t *testing.T) {
	e, peer := kinds[0].mocked(t)
	s, want := e.Rail.(*socket), []byte(nil)
	s.Caps().Group.Exclusively(func() {
		e.Do(func() {
			s.streak, s.wrote = maxStreak, engine.Uptime()+time.Hour
			s.Send(1, nil)
		})
		want = packets(header{Kind: software.Frame, Word: 1})
		expect(t, peer, want)
	})
}

func TestCloseIgnoresADeafPeer(t *testing.T) {
	each(t, func(t *testing.T, k kind) {
		e, _ := k.mocked(t)
		m := e.Memory(make([]byte, 1<<20))
		for range 32 {
			e.Write(railtest.Place{}, m)
		}
		e.Close()
	})
}

func TestClosingTheCallersSocketLosesTheRail(t *testing.T) {
	each(t, func(t *testing.T, k kind) {
		near, far := k.sockets(t)
		hubs := software.NewHubs(k.mode)
		a, b := railtest.Start(t, open(t, hubs, near, false)), railtest.Start(t, open(t, hubs, far, false))
		check(t, near.Close())
		a.Send(1, nil)
		if err := a.AwaitLoss(); !errors.Is(err, net.ErrClosed) {
			t.Errorf("lost with %v", err)
		}
		_ = b.AwaitLoss()
		if b.Close(); far.SetDeadline(time.Time{}) == nil {
			t.Error("the socket is open after Close")
		}
	})
}

func TestDiscardClosesTheSocketOnlyAfterProve(t *testing.T) {
	each(t, func(t *testing.T, k kind) {
		near, far := k.sockets(t)
		defer far.Close()
		p, err := Open(software.NewHubs(k.mode), new(sync.Mutex), near, k.exclusive)
		check(t, err)
		p.Discard()
		check(t, p.Prove(t.Context()))
		p.Discard()
		if _, err := far.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
			t.Errorf("the peer read %v", err)
		}
	})
}

func TestStandInWritesForAWriterThatWasNotWoken(t *testing.T) {
	e, peer := kinds[3].mocked(t)
	e.Rail.Caps().Group.Drain()
	e.Send(1, nil)
	expect(t, peer, packets(header{Kind: software.Frame, Word: 1}))
	s := e.Rail.(*stream)
	s.Mu.Lock()
	s.Send(2, nil)
	for s.Mu.Unlock(); ; s.Mu.Unlock() {
		s.Caps().StandIn()
		if s.Mu.Lock(); len(s.out.bytes) == 0 {
			break
		}
	}
	s.Mu.Unlock()
	expect(t, peer, packets(header{Kind: software.Frame, Word: 2}))
}

// FuzzInput gives any bytes to a rail that has ops of each kind under way, and some memory exposed.
func FuzzInput(f *testing.F) {
	f.Add(packets(header{Kind: software.WriteEnd, Len: 64}, header{Kind: software.Frame, Len: 3}, header{Kind: software.Read, Len: 64}))
	f.Add(packets(header{Kind: software.Data, Len: 8}, header{Kind: software.Value}, header{Kind: software.Ack, Word: 1}))
	f.Add(packets(header{Kind: software.MessageEnd, Len: 5}, header{Kind: software.FetchAdd, Word: 56}, header{Kind: software.Write, Len: 2, Word: 63}))
	f.Fuzz(func(t *testing.T, input []byte) {
		e, peer := kinds[0].mocked(t)
		m := e.Memory(make([]byte, 7*64))
		part := func(i int) mem.Local {
			p, err := m.Slice(i*64, 64)
			check(t, err)
			return p
		}
		at := e.Expose(mem.Read|mem.Write|mem.Atomic, part(1)).Place()
		e.Read(at, part(3))
		e.Atomic(rail.FetchAdd, at, 1)
		e.Write(at, part(0))
		e.Receive(&railtest.Op{}, part(5))
		input = slices.Clone(input)
		for b := input; len(b) >= headerSize; { // no fuzzer would guess the place
			h := software.ParseHeader(b)
			if h.Kind != software.Ack && h.Kind != software.Skip {
				h.Key, h.Word = h.Key+at.Key, h.Word+at.Addr
			}
			h.Append(b[:0])
			b = b[min(headerSize+h.Payload(), len(b)):]
		}
		go func() {
			_, _ = peer.Write(input)
			_ = peer.(*net.TCPConn).CloseWrite()
		}()
		_ = e.AwaitLoss()
		e.Close()
		for i := 0; i < 7; i += 2 {
			railtest.Same(t, "memory out of the peer's reach", part(i).Bytes(), make([]byte, 64))
		}
	})
}
