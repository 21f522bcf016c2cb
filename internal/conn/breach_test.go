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
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/mr"
)

const largeSize = wire.MaxEager + 1

func sends(frames ...wire.Frame) func(*mock) { return func(m *mock) { m.send(frames...) } }

func repeats(n int, f wire.Frame) func(*mock) { return sends(slices.Repeat([]wire.Frame{f}, n)...) }

func sendsRaw(b ...byte) func(*mock) { return func(m *mock) { m.raw(b) } }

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
		m.Discard()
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
	begun      = wire.Frame{Kind: wire.Begin, Size: 10, Data: make([]byte, 5)}
	chunkedAsk = wire.Frame{Kind: wire.Ask, Size: 4}
	closeFrame = wire.Frame{Kind: wire.Close}
)

var breaches = []struct {
	name, why string
	commit    func(*mock)
}{
	{"short frame", "no header", sendsRaw(1, 0, 0)},
	{"unknown kind", "is unknown", sendsRaw(200, 0, 0, 0, 0, 0, 0, 0)},
	{"unknown verdict", "is unknown", sends(wire.Frame{Kind: wire.Grant, Verdict: 9})},
	{"trailing bytes", "bytes long", sends(wire.Frame{Kind: wire.Ping, Data: []byte{1}})},

	{"returns unspent slots", "never spent", sends(wire.Frame{Kind: wire.Ping, Returns: wire.Returns{Slots: 40}})},
	{"returns unspent messages", "never spent", sends(wire.Frame{Kind: wire.Ping, Returns: wire.Returns{Messages: 1}})},
	{"returns unspent bytes", "never spent", sends(wire.Frame{Kind: wire.Ping, Returns: wire.Returns{Bytes: 1}})},
	{"sends without credit", "without credit", func(m *mock) {
		for i := uint64(0); m.conn.Err() == nil; i++ { // the answers use up the slots that could bring it more
			m.raw(encode(wire.Frame{Kind: wire.Revoke, ID: i}))
			m.until("the frame's turn", func() bool { // so that the next one finds a receive
				m.conn.mu.Lock()
				defer m.conn.mu.Unlock()
				return m.conn.endedLeases.Contains(i)
			})
		}
	}},
	{"too many messages", "beyond the window", func(m *mock) {
		m.spared = int(credit.Message)
		repeats(credit.WindowMessages+1, wire.Frame{Kind: wire.Message})(m)
	}},
	{"too many bytes", "beyond the window", repeats(2, wire.Frame{Kind: wire.Ask, Size: credit.WindowBytes})},
	{"takes the control slots", "kept for control", repeats(wire.MaxParts+credit.Slots, chunkedAsk)},
	{"reads no answers", "answers unread", func(m *mock) {
		m.conn.mu.Lock()
		for range maxControlBacklog - 1000 { // a head start of some seconds
			m.conn.tell(wire.Frame{Kind: wire.Ping})
		}
		m.conn.mu.Unlock()
		m.stingy = true
		m.sendMany(2000, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Revoke, ID: i} })
	}},

	{"continues nothing", "past its end", sends(wire.Frame{Kind: wire.More, Data: []byte{1}})},
	{"continues too far", "past its end", sends(begun, wire.Frame{Kind: wire.More, Data: make([]byte, 6)})},
	{"continues with nothing", "past its end", sends(begun, wire.Frame{Kind: wire.More})},
	{"message inside a message", "inside another", sends(begun, wire.Frame{Kind: wire.Message})},
	{"message after Close", "after its Close", sends(closeFrame, wire.Frame{Kind: wire.Message})},
	{"eager message too large", "began a message of", sends(wire.Frame{Kind: wire.Begin, Size: largeSize})},
	{"more data than size", "began a message of", sends(wire.Frame{Kind: wire.Begin, Size: 1, Data: []byte{1, 2}})},
	{"over MaxMessageSize", "began a message of", sends(wire.Frame{Kind: wire.Ask, Size: 8<<20 + 1})},
	{"negative size", "began a message of", sends(wire.Frame{Kind: wire.Ask, Size: 1 << 63})},
	{"empty Pack", "empty or cut short", sends(wire.Frame{Kind: wire.Pack})},
	{"short Pack", "empty or cut short", sends(wire.Frame{Kind: wire.Pack, Data: []byte{0, 0, 2, 0, 1}})},
	{"Pack inside a message", "inside another", sends(begun, wire.Frame{Kind: wire.Pack, Data: []byte{0, 0}})},
	{"Packs beyond the window", "beyond the window", repeats(2, wire.Frame{Kind: wire.Pack, Data: make([]byte, wire.MaxPayload)})},
	{"empty Ask", "is empty", sends(wire.Frame{Kind: wire.Ask})},
	{"too many parts", "too many parts", sends(wire.Frame{Kind: wire.Ask, Size: 32, Data: bytes.Repeat(wire.Parts{}.Append(1), 32)})},
	{"empty part", "a part cannot", sends(wire.Frame{Kind: wire.Ask, Size: 8, Data: wire.Parts{}.Append(0).Append(8)})},
	{"parts over the size", "do not make", sends(wire.Frame{Kind: wire.Ask, Size: 8, Data: wire.Parts{}.Append(4096)})},
	{"stray chunk", "no room", sends(wire.Frame{Kind: wire.Chunk, Data: []byte{1}})},
	{"chunk too long", "no room", func(m *mock) {
		m.send(chunkedAsk)
		m.expect(wire.Grant)
		m.send(wire.Frame{Kind: wire.Chunk, Data: make([]byte, 5)})
	}},
	{"part too long", "", func(m *mock) {
		m.send(wire.Frame{Kind: wire.Ask, Size: 8, Data: wire.Parts{}.Append(8)})
		m.expect(wire.Grant)
		m.part(9)
	}},

	{"stray Grant", "not asked for", sends(wire.Frame{Kind: wire.Grant})},
	{"takes what it did not pull", "does not suit", func(m *mock) {
		m.ask(1)
		m.send(wire.Frame{Kind: wire.Grant, Verdict: wire.Taken})
	}},
	{"stray Pull", "not asked for", sends(wire.Frame{Kind: wire.Pull})},
	{"pulls past the end", "does not have", pulls(1, largeSize+1)},
	{"pulls backwards", "does not have", pulls(2, 1)},
	{"stray Piece", "not pulled", sends(wire.Frame{Kind: wire.Piece, Data: []byte{1}})},
	{"grants too many", "at once", func(m *mock) {
		m.ask(wire.MaxParts + 1)
		m.sendMany(wire.MaxParts+1, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Grant, ID: i} })
	}},

	{"revokes impossible leases", "cannot have granted", func(m *mock) {
		m.conn.mu.Lock()
		for i := range uint64(lease.MaxLive) { // a head start
			m.conn.endedLeases.Add(2 * i)
		}
		m.conn.mu.Unlock()
		m.sendMany(2, func(i uint64) wire.Frame { return wire.Frame{Kind: wire.Revoke, ID: 2 * (lease.MaxLive + i)} })
	}},
	{"too many AllocAsks", "unanswered", repeats(maxAllocAsks+1, wire.Frame{Kind: wire.AllocAsk, Size: 8})},
	{"stray AllocReply", "was not sent", sends(wire.Frame{Kind: wire.AllocReply, Verdict: wire.NoMemory})},
	{"damaged token", "bad token", answersAlloc([]byte("token"))},
	{"another's token", "bad token", answersAlloc(wire.Token{Lender: mockID + 1, Len: 8}.Encode())},
	{"short token", "bad token", answersAlloc(wire.Token{Lender: mockID, Len: 7}.Encode())},

	{"closes twice", "Close twice", sends(closeFrame, closeFrame)},
	{"closes inside a message", "inside a message", sends(begun, closeFrame)},
	{"stray CloseAck", "was not sent", sends(wire.Frame{Kind: wire.CloseAck})},
}

func TestBreachLosesOnlyItsOwnConnection(t *testing.T) {
	e := newEnv(t, time.Hour)
	ours, theirs := honestPair(t, e)
	for _, b := range breaches {
		t.Run(b.name, func(t *testing.T) {
			m := newMock(t, e)
			l, err := m.conn.Lend(patient(t), alloc(t, e, 8, 1), mem.Read, 0)
			check(t, err)
			b.commit(m)
			m.until("the connection's end", func() bool { return false })
			eventually(t, "it has ended", func() bool { return isClosed(m.conn.Done()) })
			// What came before a Close arrived in good order, whatever follows it.
			if !errors.Is(m.conn.Err(), io.EOF) {
				m.wantLost(b.why)
			} else if loss := m.conn.loss; loss == nil || !bytes.Contains([]byte(loss.Error()), []byte(b.why)) {
				t.Fatalf("it ended with %v, want a loss that mentions %q", loss, b.why)
			}
			_ = m.conn.Close()
			if s := e.Stats(); !isClosed(l.Done()) || s.Conns != 1 || s.Leases+s.InFlight != 0 {
				t.Fatalf("%+v", s)
			}
			wantUsable(t, ours, theirs)
		})
	}
}

// The region for a message is not zeroed, and may hold what another connection left.
func TestUnfinishedMessageNeverReachesTheApplication(t *testing.T) {
	const size = 4096
	direct, chunked := wire.Frame{Kind: wire.Ask, Size: size, Data: wire.Parts{}.Append(size)}, wire.Frame{Kind: wire.Ask, Size: size}
	chunk := wire.Frame{Kind: wire.Chunk, Data: []byte{1}}
	for name, c := range map[string]struct {
		ask    wire.Frame
		finish func(*mock)
	}{
		"short part":     {direct, func(m *mock) { m.part(size - 1) }},
		"aborted chunks": {chunked, sends(chunk, wire.Frame{Kind: wire.Abort})},
		"hangs up":       {chunked, func(m *mock) { m.send(chunk); m.Discard() }},
	} {
		t.Run(name, func(t *testing.T) {
			m := newMock(t, newEnv(t, time.Hour))
			m.send(c.ask)
			m.expect(wire.Grant)
			c.finish(m)
			m.send(wire.Frame{Kind: wire.Message, Data: []byte("next")})
			got := make([]byte, size)
			n, err := m.conn.RecvInto(patient(t), got)
			if lost := name == "hangs up"; lost != errors.Is(err, ErrPeerLost) || !lost && string(got[:n]) != "next" {
				t.Fatalf("received %d bytes, with error %v", n, err)
			}
		})
	}
}

// FuzzFrames feeds a connection, which has one of everything outstanding, frames
// that are each a length byte and then their bytes. Whatever they are, it must
// end when the peer does, with every request resolved and all memory returned.
func FuzzFrames(f *testing.F) {
	for _, frames := range [][]wire.Frame{
		{{Kind: wire.Message, Data: []byte("whole")}, begun, {Kind: wire.More, Data: make([]byte, 5)}, closeFrame, {Kind: wire.CloseAck}},
		{chunkedAsk, {Kind: wire.Chunk, Data: []byte{1, 2}}, {Kind: wire.Abort}, {Kind: wire.Ask, Size: 8, Data: wire.Parts{}.Append(8)}},
		{{Kind: wire.Grant, Verdict: wire.Copy}, {Kind: wire.Grant, ID: 1}, {Kind: wire.Ping, Returns: wire.Returns{Slots: 2, Messages: 1}}},
		{{Kind: wire.AllocAsk, Size: 1 << 20}, {Kind: wire.Released, ID: 1}, {Kind: wire.AllocAsk, ID: 1, Size: 64}, {Kind: wire.Released}},
		{{Kind: wire.Revoke}, {Kind: wire.AllocReply, Data: wire.Token{Lender: mockID, Len: 8}.Encode()}, {Kind: wire.Busy}},
		{{Kind: wire.Pack, Data: []byte{1, 0, 7, 0, 0, 2, 0, 8, 9}}, chunkedAsk, {Kind: wire.Pack, Data: []byte{0, 0}}},
		{{Kind: wire.Pull, Size: 9, End: 4000}, {Kind: wire.Pull, ID: 1, Size: largeSize - 1, End: largeSize}, {Kind: wire.Grant, ID: 1, Verdict: wire.Taken}},
		{{Kind: wire.Probe}, {Kind: wire.Starved, Size: 1<<32 - 1}, {Kind: wire.Revoke, ID: 1<<64 - 1}, {Kind: wire.AllocAsk, Size: 1 << 63}},
	} {
		var seed []byte
		for _, frame := range frames {
			b := encode(frame)
			seed = append(append(seed, byte(len(b))), b...)
		}
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		e := newEnv(t, time.Hour)
		m := newMock(t, e)
		lent := alloc(t, e, 8, 1)
		l, err := m.conn.Lend(patient(t), lent, mem.Read, 0)
		check(t, err)
		m.ask(2)
		m.askAlloc(8)
		for len(input) > 0 && m.credit > 1 {
			n := min(int(input[0]), len(input)-1)
			m.raw(input[1:][:n])
			input = input[1+n:]
			m.poll()
		}
		m.raw(nil) // a breach, which shows that all before it has been dealt with
		m.until("the connection's end", func() bool { return isClosed(m.conn.Done()) })
		m.Discard()
		for {
			region, err := m.conn.Recv(patient(t))
			if errors.Is(err, ErrPeerLost) || errors.Is(err, io.EOF) {
				break
			}
			check(t, errors.Join(err, region.Free()))
		}
		if s := e.Stats(); !isClosed(l.Done()) || s.Conns+s.Leases+s.InFlight != 0 || !bytes.Equal(lent.Bytes(), bytes.Repeat([]byte{1}, 8)) {
			t.Fatalf("%+v", s)
		}
	})
}
