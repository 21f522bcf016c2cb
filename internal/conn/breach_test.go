package conn

import (
	"bytes"
	"context"
	"errors"
	"io"
	"slices"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/lease"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/mr"
)

const largeSize = rail.MinEager + 1

func sends(frames ...wire.Frame) func(*mock) { return func(m *mock) { m.send(frames...) } }

func repeats(n int, f wire.Frame) func(*mock) { return sends(slices.Repeat([]wire.Frame{f}, n)...) }

func returns(r wire.Returns) func(*mock) {
	return func(m *mock) { m.raw(wire.Head(wire.Ping, r), nil) }
}

// ask has the real end begin n large messages, and waits for their Ask frames.
func (m *mock) ask(n int) {
	src := []mr.LocalMemoryRegion{mr.LocalMemoryRegion(alloc(m.t, m.conn.env, largeSize, 1))}
	for range n {
		m.conn.SendAsync(context.Background(), src)
		m.expect(wire.Ask)
	}
}

// askAlloc has the real end call AllocRemote, and waits for its frame.
func (m *mock) askAlloc(size int) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		_, _ = m.conn.AllocRemote(context.Background(), size)
	}()
	m.t.Cleanup(func() {
		m.hangUp()
		<-done
	})
	m.expect(wire.AllocAsk)
}

func pulls(from, to uint64) func(*mock) {
	return func(m *mock) {
		m.ask(1)
		m.send(wire.Frame{Kind: wire.Pull, Size: from, End: to})
	}
}

func answersAlloc(token []byte) func(*mock) {
	return func(m *mock) {
		m.askAlloc(8)
		m.send(wire.Frame{Kind: wire.AllocReply, Data: token})
	}
}

var (
	halfSent   = wire.Frame{Kind: wire.Begin, Size: 10, Data: make([]byte, 5)}
	directAsk  = wire.Frame{Kind: wire.Ask, Size: largeSize}
	pulledAsk  = wire.Frame{Kind: wire.Ask, Size: largeSize, Verdict: wire.Pulled}
	closeFrame = wire.Frame{Kind: wire.Close}
)

var breaches = []struct {
	name, why string
	commit    func(*mock)
}{
	{"short frame", "bytes long", func(m *mock) { m.raw(uint64(wire.Revoke), []byte{1}) }},
	{"unknown kind", "is unknown", func(m *mock) { m.raw(200, nil) }},
	{"unknown verdict", "is unknown", sends(wire.Frame{Kind: wire.Grant, Verdict: 9})},
	{"trailing bytes", "bytes long", sends(wire.Frame{Kind: wire.Ping, Data: []byte{1}})},

	{"returns unspent room", "never spent", returns(wire.Returns{Room: 1})},
	{"returns unspent messages", "never spent", returns(wire.Returns{Messages: 1})},
	{"returns unspent bytes", "never spent", returns(wire.Returns{Bytes: 1})},
	{"returns them to a receiver", "never spent", func(m *mock) {
		done := m.receive(patient(m.t), make([]byte, 1))
		m.raw(wire.Head(wire.Message, wire.Returns{Bytes: 1}), nil)
		<-done
	}},
	{"sends without room", "than it has room for", func(m *mock) {
		m.do(func() { m.full = true }) // so that no room comes back
		repeats(3, wire.Frame{Kind: wire.Message, Data: make([]byte, credit.MaxUnasked)})(m)
	}},
	{"narrows what is narrow", "did not have", sends(wire.Frame{Kind: wire.Narrow})},
	{"too many messages", "beyond the window", repeats(credit.WindowMessages+1, wire.Frame{Kind: wire.Message})},
	{"too many bytes", "beyond the window", repeats(2, wire.Frame{Kind: wire.Ask, Size: credit.WindowBytes})},
	{"reads no answers", "answers unread", func(m *mock) {
		m.do(func() { m.full = true })
		m.sendMany(maxControlBacklog+1, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Revoke, ID: i} })
	}},

	{"continues nothing", "past its end", sends(wire.Frame{Kind: wire.More, Data: []byte{1}})},
	{"continues too far", "past its end", sends(halfSent, wire.Frame{Kind: wire.More, Data: make([]byte, 6)})},
	{"continues with nothing", "past its end", sends(halfSent, wire.Frame{Kind: wire.More})},
	{"message inside a message", "inside another", sends(halfSent, wire.Frame{Kind: wire.Message})},
	{"message after Close", "after its Close", sends(closeFrame, wire.Frame{Kind: wire.Message})},
	{"eager message too large", "began a message of", sends(wire.Frame{Kind: wire.Begin, Size: credit.MaxUnasked + 1})},
	{"more data than size", "began a message of", sends(wire.Frame{Kind: wire.Begin, Size: 1, Data: []byte{1, 2}})},
	{"over MaxMessageSize", "began a message of", sends(wire.Frame{Kind: wire.Ask, Size: 8<<20 + 1})},
	{"negative size", "began a message of", sends(wire.Frame{Kind: wire.Ask, Size: 1 << 63})},
	{"drops nothing", "had not begun", sends(wire.Frame{Kind: wire.Drop})},
	{"small Ask", "small message", sends(wire.Frame{Kind: wire.Ask, Size: rail.MinEager})},
	{"long plan", "too long a plan", sends(wire.Frame{Kind: wire.Ask, Size: largeSize, Data: make([]byte, rail.MaxPlan+1)})},
	{"bad plan", "is impossible", func(m *mock) {
		m.do(func() { m.refuse = rail.ErrBadPlan })
		m.send(directAsk)
	}},
	{"piece too long", "more than was pulled", sends(pulledAsk, wire.Frame{Kind: wire.Supply}, wire.Frame{Kind: wire.Piece, Data: make([]byte, largeSize+1)})},

	{"stray Grant", "not asked for", sends(wire.Frame{Kind: wire.Grant})},
	{"takes what it did not pull", "does not suit", func(m *mock) {
		m.ask(1)
		m.send(wire.Frame{Kind: wire.Grant, Verdict: wire.Pulled})
	}},
	{"stray Pull", "not asked for", sends(wire.Frame{Kind: wire.Pull})},
	{"pulls past the end", "does not have", pulls(1, largeSize+1)},
	{"pulls backwards", "does not have", pulls(2, 1)},
	{"stray Supply", "not pulled", sends(wire.Frame{Kind: wire.Supply})},

	{"revokes impossible leases", "cannot have granted", func(m *mock) {
		m.sendMany(lease.MaxLive+2, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Revoke, ID: 2 * i} })
	}},
	{"too many AllocAsks", "unanswered", func(m *mock) {
		ask := wire.Frame{Kind: wire.AllocAsk, Size: 8}
		m.do(func() {
			m.inbound = slices.Repeat([]rawFrame{{uint64(ask.Kind), ask.AppendBody(nil)}}, lease.MaxAllocAsks+1)
		})
	}},
	{"stray AllocReply", "was not sent", sends(wire.Frame{Kind: wire.AllocReply, Verdict: wire.NoMemory})},
	{"damaged token", "bad token", answersAlloc([]byte("token"))},
	{"another's token", "bad token", answersAlloc(wire.Token{Lender: mockID + 1, Len: 8}.Encode())},
	{"short token", "bad token", answersAlloc(wire.Token{Lender: mockID, Len: 7}.Encode())},

	{"closes twice", "Close twice", sends(closeFrame, closeFrame)},
	{"closes inside a message", "inside a message", sends(halfSent, closeFrame)},
	{"stray CloseAck", "was not sent", sends(wire.Frame{Kind: wire.CloseAck})},
}

func TestBreachLosesOnlyItsOwnConnection(t *testing.T) {
	e := newEnv(t, time.Hour)
	honest := newMock(t, e)
	for _, b := range breaches {
		t.Run(b.name, func(t *testing.T) {
			m := newMock(t, e)
			l := m.lend(alloc(t, e, 8, 1), mem.Read)
			b.commit(m)
			eventually(t, "it has ended", func() bool { return isClosed(m.conn.Done()) })
			// What came before a Close arrived in good order, whatever follows it.
			if !errors.Is(m.conn.Err(), io.EOF) {
				m.wantLost(b.why)
			} else if loss := m.conn.life.loss; loss == nil || !bytes.Contains([]byte(loss.Error()), []byte(b.why)) {
				t.Fatalf("it ended with %v, want a loss that mentions %q", loss, b.why)
			}
			_ = m.conn.Close()
			if s := e.Stats(); !isClosed(l.Done()) || s.Conns != 1 || s.Leases+s.InFlight != 0 {
				t.Fatalf("%+v", s)
			}
			check(t, honest.conn.SendBytes(patient(t), nil))
		})
	}
}

// The region for a message is not zeroed, and may hold what another connection left.
func TestUnfinishedMessageNeverReachesTheApplication(t *testing.T) {
	supply, piece, drop := wire.Frame{Kind: wire.Supply}, wire.Frame{Kind: wire.Piece, Data: []byte{1}}, wire.Frame{Kind: wire.Drop}
	for name, leave := range map[string]func(*mock){
		"short payload":  func(m *mock) { m.send(directAsk); m.finish(largeSize - 1) },
		"aborted pieces": sends(pulledAsk, supply, piece, wire.Frame{Kind: wire.Abort}),
		"dropped small":  sends(halfSent, drop),
		"dropped housed": sends(wire.Frame{Kind: wire.Begin, Size: largeSize}, drop),
		"hangs up":       func(m *mock) { m.send(pulledAsk, supply, piece, wire.Frame{Kind: wire.Message}); m.hangUp() },
	} {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, newEnv(t, time.Hour))
			leave(m)
			m.send(wire.Frame{Kind: wire.Message, Data: []byte("next")})
			got := make([]byte, largeSize)
			n, err := m.conn.RecvInto(patient(t), got)
			if lost := name == "hangs up"; lost != errors.Is(err, ErrPeerLost) || !lost && string(got[:n]) != "next" {
				t.Fatalf("received %d bytes, with error %v", n, err)
			}
		})
	}
}

func TestKeyIsGoneBeforeItsLeaseIsDone(t *testing.T) {
	m := newMock(t, newEnv(t, time.Hour))
	l := m.lend(alloc(t, m.conn.env, 8, 1), mem.Write)
	l.Freed()
	if m.expect(wire.Revoke); isClosed(l.Done()) || m.keys != 1 {
		t.Fatal("the lease or its key ended before the borrower had answered")
	}
	if m.send(wire.Frame{Kind: wire.Released}); !isClosed(l.Done()) || m.keys != 0 {
		t.Fatalf("after the answer there are %d keys", m.keys)
	}
}

// FuzzFrames feeds a connection, which has one of everything outstanding, frames
// that are each a length byte, a kind and a body. Whatever they are, it must
// end when the peer does, with every request resolved and all memory returned.
func FuzzFrames(f *testing.F) {
	for _, frames := range [][]wire.Frame{
		{{Kind: wire.Message, Data: []byte("whole")}, halfSent, {Kind: wire.More, Data: make([]byte, 5)}, closeFrame, {Kind: wire.CloseAck}},
		{pulledAsk, {Kind: wire.Supply}, {Kind: wire.Piece, Data: []byte{1, 2}}, {Kind: wire.Abort}, directAsk, halfSent, {Kind: wire.Drop}},
		{{Kind: wire.Grant, Verdict: wire.Dropped}, {Kind: wire.Grant, ID: 1}, {Kind: wire.Widen}, {Kind: wire.Narrow}},
		{{Kind: wire.AllocAsk, Size: 1 << 20}, {Kind: wire.Released, ID: 1}, {Kind: wire.AllocAsk, ID: 1, Size: 64}, {Kind: wire.Released}},
		{{Kind: wire.Revoke}, {Kind: wire.AllocReply, Data: wire.Token{Lender: mockID, Len: 8}.Encode()}, {Kind: wire.Busy}},
		{{Kind: wire.Pull, Size: 9, End: 4000}, {Kind: wire.Pull, ID: 1, Size: largeSize - 1, End: largeSize}, {Kind: wire.Grant, ID: 1, Verdict: wire.Pulled}},
		{{Kind: wire.Starved, Size: 1<<64 - 1}, {Kind: wire.Revoke, ID: 1<<64 - 1}, {Kind: wire.AllocAsk, Size: 1 << 63}},
	} {
		var seed []byte
		for _, frame := range frames {
			b := frame.AppendBody(nil)
			seed = append(append(seed, byte(len(b)), byte(frame.Kind)), b...)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		e := newEnv(t, time.Hour)
		m := newMock(t, e)
		lent := alloc(t, e, 8, 1)
		l := m.lend(lent, mem.Read)
		m.ask(2)
		m.askAlloc(8)
		for len(input) > 1 {
			n := min(int(input[0]), len(input)-2)
			m.raw(uint64(input[1]), input[2:][:n])
			input = input[2+n:]
		}
		m.hangUp()
		for {
			region, err := m.conn.Recv(patient(t))
			if errors.Is(err, ErrPeerLost) || errors.Is(err, io.EOF) {
				break
			}
			check(t, errors.Join(err, region.Free()))
		}
		_ = m.conn.Close()
		if s := e.Stats(); !isClosed(l.Done()) || s.Conns+s.Leases+s.InFlight != 0 || !bytes.Equal(lent.Bytes(), bytes.Repeat([]byte{1}, 8)) {
			t.Fatalf("%+v", s)
		}
	})
}

// Whichever answer is the one too many, the connection ends once.
func TestUnreadAnswersLoseAPeerWhileItCloses(t *testing.T) {
	for excess := range 3 {
		m := newMock(t, newEnv(t, time.Hour))
		m.conn.life.beginClose()
		m.expect(wire.Close)
		m.locked(func() { m.full = true })
		m.send(wire.Frame{Kind: wire.CloseAck})
		m.sendMany(maxControlBacklog+excess-1, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Revoke, ID: i} })
		m.send(closeFrame)
		<-m.conn.Done()
		if loss := m.conn.life.loss; errors.Is(loss, rail.ErrBreach) != (excess > 0) {
			t.Errorf("with %d answers too many, its loss is %v", excess, loss)
		}
	}
}
