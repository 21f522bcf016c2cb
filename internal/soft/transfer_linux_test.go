package soft

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// scatter cuts the first n bytes of m into up to 16 SGEs, some of them empty.
func scatter(rng *rand.Rand, m *memory, n int) []driver.SGE {
	cuts := []int{0, n}
	for range rng.IntN(16) {
		cuts = append(cuts, rng.IntN(n+1))
	}
	slices.Sort(cuts)
	var sges []driver.SGE
	for i, cut := range cuts[1:] {
		sges = append(sges, m.sge(cuts[i], cut-cuts[i]))
	}
	return sges
}

func TestTransfersOfEveryShape(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		const size = 2 << 20
		rng := rand.New(rand.NewPCG(1, 2))
		src, mid, dst := a.memory(size).fill(1), b.memory(size), a.memory(size)
		for i := range 150 {
			n := rng.IntN(1 << (i % 22))
			r := access(driver.OpWrite, src, mid)
			r.SGEs = scatter(rng, src, n)
			if n <= maxInline && rng.IntN(2) == 0 {
				r.Flags |= driver.Inline
			}
			if rng.IntN(2) == 0 {
				r.Op = driver.OpSend
				b.receive(scatter(rng, mid, n+1)...)
			}
			back := access(driver.OpRead, dst, mid)
			back.SGEs = scatter(rng, dst, n)
			a.post(r, back)
			a.next(driver.Success)
			a.next(driver.Success)
			if r.Op == driver.OpSend && b.next(driver.Success).Bytes != uint32(n) {
				t.Fatalf("a message of %d bytes changed its length", n)
			}
			if !bytes.Equal(dst.bytes[:n], src.bytes[:n]) || mid.bytes[n] != 0 || dst.bytes[n] != 0 {
				t.Fatalf("round %d: operation %d of %d bytes moved the wrong ones", i, r.Op, n)
			}
			clear(mid.bytes[:n])
			clear(dst.bytes[:n])
		}
	})
}

func TestBacklogBothWays(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		const size, count = 200 << 10, 64
		dsts := map[*end]*memory{}
		want := a.memory(size * count).fill(3).bytes
		for _, e := range []*end{a, b} {
			dsts[e] = e.memory(size * count)
			for i := range count {
				e.receive(dsts[e].sge(i*size, size))
			}
		}
		for _, e := range []*end{a, b} {
			src := e.memory(size * count).fill(3)
			for i := range count {
				e.post(driver.SendRequest{Op: driver.OpSend, SGEs: []driver.SGE{src.sge(i*size, size)}})
			}
		}
		for e, dst := range dsts {
			for range count {
				e.next(driver.Success)
			}
			if !bytes.Equal(dst.bytes, want) {
				t.Fatal("wrong bytes arrived")
			}
		}
	})
}

func TestInlineIsCopiedByThePost(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		const size, count = maxInline, 100
		src, dst := a.memory(size), b.memory(size*count)
		for i := range count {
			r := send(src.fill(byte(i)))
			r.Flags = driver.Inline
			a.post(r) // it waits for its receive
		}
		for i := range count {
			b.receive(dst.sge(i*size, size))
		}
		for i := range count {
			b.next(driver.Success)
			if !bytes.Equal(dst.bytes[i*size:][:size], src.fill(byte(i)).bytes) {
				t.Fatalf("message %d changed after its post", i)
			}
		}
	})
}

func TestImmediatesAndAtomics(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		local, word := a.memory(8), b.memory(8)
		binary.NativeEndian.PutUint64(local.bytes, 40)
		write := access(driver.OpWriteImm, local, word)
		write.Imm = 77
		b.receive()
		a.post(write)
		a.next(driver.Success)
		if c := b.next(driver.Success); c.Op != driver.DidRecvWriteImm || c.Imm != 77 || c.Bytes != 8 {
			t.Fatalf("got %+v", c)
		}
		for _, step := range []struct {
			op                  driver.Opcode
			operand, swap, want uint64
		}{
			{driver.OpFetchAdd, 2, 0, 40},
			{driver.OpCompareAndSwap, 41, 1, 42},
			{driver.OpCompareAndSwap, 42, 9, 42},
			{driver.OpFetchAdd, 0, 0, 9},
		} {
			r := access(step.op, local, word)
			r.CompareAdd, r.Swap = step.operand, step.swap
			a.post(r)
			a.next(driver.Success)
			if got := binary.NativeEndian.Uint64(local.bytes); got != step.want {
				t.Fatalf("%+v fetched %d", step, got)
			}
		}
	})
}

func TestReadsWaitForTheirLimit(t *testing.T) {
	eachPath(t, func(_ *testing.T, a, b *end) {
		r := access(driver.OpRead, a.memory(64), b.memory(64))
		a.post(slices.Repeat([]driver.SendRequest{r}, 100)...)
		for range 100 {
			a.next(driver.Success)
		}
	})
}

func (e *end) bind(m *memory, off, n int, rights driver.Access) (driver.Window, driver.SendRequest) {
	w := must(e.pd.NewWindow())
	return w, driver.SendRequest{
		Op: driver.OpBind, Flags: driver.Signaled, RemoteKey: w.RemoteKey() ^ 1,
		Bind: &driver.Binding{Window: w, MR: m.MR, Addr: m.sge(off, n).Addr, Len: uint64(n), Access: rights},
	}
}

func TestCompletionProvesEarlierWrites(t *testing.T) {
	eachPath(t, func(t *testing.T, a, b *end) {
		src, dst := a.memory(1<<20).fill(1), b.memory(1<<20)
		w, bind := a.bind(src, 0, 8, driver.RemoteRead)
		closeLater(t, w)
		b.receive()
		for _, last := range []driver.SendRequest{bind, emptySend} {
			clear(dst.bytes)
			write := access(driver.OpWrite, src, dst)
			write.Flags = 0
			a.post(write, last)
			if a.next(driver.Success); !bytes.Equal(dst.bytes, src.bytes) {
				t.Fatal("a later request completed before the write had landed")
			}
		}
	})
}
