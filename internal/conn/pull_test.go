package conn

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/wire"
)

func newMockWithoutMemory(t *testing.T) *mock {
	e := newEnv(t, time.Hour)
	hog, err := e.Heap.AllocInternal(int(e.cfg.MaxMemory))
	check(t, err)
	t.Cleanup(func() { _ = hog.Free() })
	return newMock(t, e)
}

// pullOf has the real end receive into p, and waits for its Pull frame.
func (m *mock) pullOf(ctx context.Context, p []byte) <-chan error {
	done := make(chan error, 1)
	go func() {
		_, err := m.conn.RecvInto(ctx, p)
		done <- err
	}()
	m.expect(wire.Pull)
	return done
}

func TestPiecesOfAPullThatWasGivenUpGoNowhere(t *testing.T) {
	m := newMockWithoutMemory(t)
	m.send(chunkedAsk)
	ctx, cancel := context.WithCancel(patient(t))
	first, second := make([]byte, 4), make([]byte, 4)
	done := m.pullOf(ctx, first)
	if cancel(); !errors.Is(<-done, context.Canceled) || m.expect(wire.Pull).End != 0 {
		t.Fatal("the pull was not given up")
	}
	done = m.pullOf(patient(t), second)
	m.send(wire.Frame{Kind: wire.Piece, Data: []byte("late")}, wire.Frame{Kind: wire.Piece, ID: 2, Data: []byte("good")})
	check(t, <-done)
	if verdict := m.expect(wire.Grant).Verdict; verdict != wire.Taken || string(second) != "good" || !bytes.Equal(first, make([]byte, 4)) {
		t.Fatalf("the verdict is %d, and the buffers hold %q and %q", verdict, first, second)
	}
}

func TestPullMovesOnFromAWithdrawnMessageAndRefusesExcess(t *testing.T) {
	m := newMockWithoutMemory(t)
	m.send(chunkedAsk, chunkedAsk)
	p := make([]byte, 8)
	done := m.pullOf(patient(t), p)
	m.send(wire.Frame{Kind: wire.Abort})
	if id := m.expect(wire.Pull).ID; id != 1 {
		t.Fatalf("it went on to pull message %d", id)
	}
	m.send(wire.Frame{Kind: wire.Piece, ID: 1, Data: []byte("five!")})
	m.wantLost("more than was pulled")
	if err := <-done; !errors.Is(err, ErrPeerLost) || !bytes.Equal(p, make([]byte, 8)) {
		t.Fatalf("got %q and error %v", p, err)
	}
}

func TestSendBytesCancelledAfterItsLastPieceRunsToItsEnd(t *testing.T) {
	m := newMockWithoutMemory(t)
	ctx, cancel := context.WithCancel(patient(t))
	p, done := bytes.Repeat([]byte{7}, largeSize), make(chan error)
	go func() { done <- m.conn.SendBytes(ctx, p) }()
	m.expect(wire.Ask)
	last := wire.Frame{Kind: wire.Pull, Size: largeSize - 1, End: largeSize}
	m.send(last)
	m.expect(wire.Piece)
	if cancel(); !errors.Is(<-done, engine.ErrInFlight) {
		t.Fatal("the call claims that nothing happened")
	}
	clear(p)
	m.send(last)
	if f := m.expect(wire.Piece); f.ID != 1 || !bytes.Equal(f.Data, []byte{7}) {
		t.Fatalf("pulled again, it sent %+v", f)
	}
	m.send(wire.Frame{Kind: wire.Grant, Verdict: wire.Taken})
	m.until("the message counts as sent", func() bool { return m.conn.env.Stats().Sends == 1 })
	check(t, m.conn.Err())
}

func TestMessageThatWasPulledIsCopiedFromItsStart(t *testing.T) {
	m := newMock(t, newEnv(t, time.Hour))
	m.ask(2)
	m.send(wire.Frame{Kind: wire.Pull, Size: largeSize, End: largeSize}, wire.Frame{Kind: wire.Pull, ID: 1}, wire.Frame{Kind: wire.Grant, Verdict: wire.Copy})
	for got := 0; got < largeSize; {
		got += len(m.expect(wire.Chunk).Data)
	}
}
