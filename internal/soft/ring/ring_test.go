package ring

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"testing"
)

func pair() (a, b *End, mem []byte) {
	mem = make([]byte, Size)
	return New(mem, true), New(mem, false), mem
}

func write(e *End, record []byte) []byte {
	room := e.Room()
	if room == nil {
		return nil
	}
	n := copy(room, record)
	e.Publish(n)
	return record[:n]
}

// writeInPlace is write for a record that goes whole or not at all.
func writeInPlace(e *End, record []byte) []byte {
	room := e.RoomFor(len(record))
	if room == nil {
		return nil
	}
	e.Commit(copy(room, record))
	return record
}

func read(t *testing.T, e *End) []byte {
	t.Helper()
	record, err := e.Peek()
	if err != nil {
		t.Fatal(err)
	}
	if record != nil {
		defer e.Consume(record)
	}
	return bytes.Clone(record)
}

// TestGoldenLayout fixes version 2 of the shared memory.
func TestGoldenLayout(t *testing.T) {
	_, b, mem := pair()
	b.SetProof(5, 6)
	b.AcceptLoans()
	b.Sleep(true)
	b.Lend(9)
	write(b, []byte{7})
	write(b, bytes.Repeat([]byte{8}, 121))
	write(b, bytes.Repeat([]byte{9}, 121))
	b.OutTray()[0] = 10
	const side, cells, area = 512, 4096 + 8192, 4096 + 16384 + 262144
	for at, want := range map[int]uint64{
		side: 3, side + 256: 5, side + 264: 6, side + 272: 1, side + 384 + 8: 9<<3 | 1,
		cells: 1<<40 | 1, cells + 8: 7, cells + 128: 2<<40 | 121, cells + 256: 3<<40 | 128<<20 | 121,
		area + 120: 8, area + 248: 9, area + 2*262144: 10,
	} {
		if got := binary.NativeEndian.Uint64(mem[at:]); got != want {
			t.Errorf("at %d: got %#x, want %#x", at, got, want)
		}
	}
	if Size != area+3*262144 {
		t.Errorf("the size is %d", Size)
	}
}

func TestRecordsArriveInOrder(t *testing.T) {
	a, b, _ := pair()
	rng, noise := rand.New(rand.NewPCG(1, 1)), make([]byte, 2*maxRecord)
	for i := range noise {
		noise[i] = byte(rng.Uint32())
	}
	var queue [][]byte
	for i := range 20000 {
		if eagerness := 2 + i/1000%2*5; rng.IntN(10) < eagerness {
			record, send := noise[rng.IntN(maxRecord):][:1+rng.IntN(maxRecord>>(i/2000))], write
			if len(record) <= minRecord && rng.IntN(2) == 0 {
				send = writeInPlace
			}
			if record = send(a, record); record != nil {
				queue = append(queue, record)
			} else if len(queue) == 0 {
				t.Fatal("an empty ring has no room")
			}
		} else if got := read(t, b); len(queue) > 0 && bytes.Equal(got, queue[0]) {
			queue = queue[1:]
		} else if len(queue) > 0 || got != nil {
			t.Fatalf("step %d: wrong record", i)
		}
	}
}

func TestLightUseStaysOnFewPages(t *testing.T) {
	a, b, _ := pair()
	for range 1000 {
		write(a, bytes.Repeat([]byte{1}, 2000))
		read(t, b)
	}
	if last := bytes.LastIndexByte(a.outArea[:], 1); last > 12<<10 {
		t.Fatalf("wrote as far as byte %d", last)
	}
}

func TestBellRingsOnlyForASleeper(t *testing.T) {
	a, b, _ := pair()
	rang := func(e *End, want bool) {
		t.Helper()
		if e.Bell != want {
			t.Fatalf("the bell is %v", e.Bell)
		}
		e.Bell = false
	}
	write(a, []byte{1})
	rang(a, false)
	b.Sleep(false)
	write(a, []byte{1})
	rang(a, true)
	for write(a, []byte{1}) != nil {
		rang(a, false)
	}
	for _, room := range []bool{false, true} {
		a.Sleep(room)
		for range reportEvery {
			read(t, b)
		}
		rang(b, room)
	}
}

func TestPeerIsNotTrusted(t *testing.T) {
	a, b, _ := pair()
	for _, word := range []uint64{0, fieldMask, areaSize<<fieldBits | 200} {
		a.out[0].word.Store(1<<(2*fieldBits) | word)
		if _, err := b.Peek(); !errors.Is(err, ErrCorrupt) {
			t.Errorf("word %#x: got %v", word, err)
		}
	}
	for i := range uint64(1000) {
		b.own.consumed.Store(i * 0x9e3779b97f4a7c15 >> (i % 64))
		if write(a, make([]byte, 5000)); a.freed > a.produced || a.produced-a.freed > cells {
			t.Fatalf("%d cells produced and %d freed", a.produced, a.freed)
		}
	}
}

func TestRecalledLoansAreWorthless(t *testing.T) {
	a, b, _ := pair()
	a.Lend(1).Recall()
	if _, ok := b.Borrow(1); ok {
		t.Error("borrowed a recalled loan")
	}
	lent := a.Lend(2)
	borrowed, ok := b.Borrow(2)
	if lent.Recall(); !ok || b.Return(borrowed) {
		t.Error("a copy outlasted its loan")
	}
	lent = a.Lend(3)
	borrowed, _ = b.Borrow(3)
	ok = b.Return(borrowed)
	lent.Recall()
	if ended, taken := lent.Outcome(); !ok || !ended || !taken {
		t.Error("a finished copy was undone")
	}
	lent = a.Lend(4)
	borrowed, _ = b.Borrow(4)
	b.Decline(borrowed)
	lent.Recall()
	lent.HandOver()
	if ended, taken := borrowed.Outcome(); !ended || taken {
		t.Error("a recalled loan was handed over")
	}
}
