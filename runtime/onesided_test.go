package runtime_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestWriteThenRead(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx := testenv.Context(t)
		for _, size := range []int{0, 1, 64, 257, 4097, 1 << 20, 6<<20 + 1} {
			local, _, remote := share(t, b, a, make([]byte, size+2), mr.Read|mr.Write)
			data, middle := pattern(uint64(size), size), slice(t, remote, 1, size+1)
			check(t, a.Conn.Write(ctx, middle, region(t, a.Runtime, data)))
			wantBytes(t, local.Bytes(), slices.Concat([]byte{0}, data, []byte{0}))
			back := region(t, a.Runtime, make([]byte, size))
			res, err := a.Conn.ReadAsync(ctx, middle, back).Wait(ctx)
			check(t, err)
			wantBytes(t, back.Bytes()[:res.Bytes], data)
		}
	})
}

func TestListsLongerThanTheDeviceAllows(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		const count, size = 500, 33
		ctx, data := testenv.Context(t), pattern(1, count*size)
		local, _, remote := share(t, b, a, make([]byte, count*size), mr.Read|mr.Write)
		var out, back []mr.LocalMemoryRegion
		for part := range slices.Chunk(data, size) {
			out, back = append(out, region(t, a.Runtime, part)), append(back, region(t, a.Runtime, make([]byte, size)))
		}
		check(t, a.Conn.Write(ctx, remote, out...))
		wantBytes(t, local.Bytes(), data)
		check(t, a.Conn.Read(ctx, remote, back...))
		for i, r := range back {
			wantBytes(t, r.Bytes(), out[i].Bytes())
		}
	})
}

func TestBatches(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		const count, size = 1000, 16
		ctx := testenv.Context(t)
		local, _, remote := share(t, b, a, make([]byte, count*size), mr.Read|mr.Write)
		out, back := region(t, a.Runtime, pattern(2, count*size)), region(t, a.Runtime, make([]byte, count*size))
		mirrored := func(r mr.LocalMemoryRegion) (ts []runtime.Transfer) {
			for i := range count {
				ts = append(ts, runtime.Transfer{Local: slice(t, r, i*size, size), Remote: slice(t, remote, (count-1-i)*size, size)})
			}
			return ts
		}

		tooLong := append(mirrored(out), runtime.Transfer{Local: out, Remote: slice(t, remote, 0, 1)})
		_, err := a.Conn.WriteBatch(ctx, tooLong).Wait(ctx)
		wantError(t, err, mr.ErrOutOfRange)
		wantText(t, err, "transfer 1000")
		wantUsable(t, a, b)
		wantBytes(t, local.Bytes(), make([]byte, count*size))

		ts := mirrored(out)
		written := a.Conn.WriteBatch(ctx, ts)
		clear(ts)
		res, err := a.Conn.ReadBatch(ctx, mirrored(back)).Wait(ctx)
		check(t, err)
		wantBytes(t, back.Bytes()[:res.Bytes], out.Bytes())
		wantBytes(t, local.Bytes()[:size], out.Bytes()[(count-1)*size:])
		for _, f := range []interface{ Done() <-chan struct{} }{written, a.Conn.WriteBatch(ctx, nil)} {
			wantClosed(t, "a batch's Done", f.Done())
		}
	})
}

func TestMessageFollowsEarlierWrites(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		const size = 6 << 20 // more than is ever in flight
		ctx := testenv.Context(t)
		local, _, remote := share(t, b, a, make([]byte, size), mr.Write)
		for round, notice := range []int{1, 100_000} {
			data := pattern(uint64(round), size)
			written := a.Conn.WriteAsync(ctx, remote, region(t, a.Runtime, data))
			sent := a.Conn.SendAsync(ctx, region(t, a.Runtime, make([]byte, notice)))
			wantMessage(t, b.Conn, make([]byte, notice))
			arrived := bytes.Clone(local.Bytes())
			for _, f := range []*pollers.Future{written, sent} {
				_, err := f.Wait(ctx)
				check(t, err)
			}
			wantBytes(t, arrived, data)
		}
	})
}

func hasAtomics(t *testing.T, c *runtime.Conn) bool {
	dev, err := rdma.Open(c.Info().Device)
	check(t, err)
	defer dev.Close()
	return dev.Attr().Atomics
}

func TestFailedAtomicReturnsNoEarlierValue(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx := testenv.Context(t)
		_, _, word := share(t, b, a, binary.NativeEndian.AppendUint64(nil, 40), mr.Read|mr.Atomic)
		if _, err := a.Conn.FetchAdd(ctx, word, 2); hasAtomics(t, a.Conn) {
			check(t, err)
		}
		rdmatest.FailNext(t, a.Conn)
		if prev, err := a.Conn.FetchAdd(ctx, word, 2); prev != 0 || err == nil {
			t.Fatalf("got %d, with error %v", prev, err)
		}
	})
}

func TestAtomics(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx := testenv.Context(t)
		local, _, word := share(t, b, a, binary.NativeEndian.AppendUint64(nil, 40), mr.Read|mr.Atomic)
		prev, err := a.Conn.FetchAdd(ctx, word, 2)
		if !hasAtomics(t, a.Conn) {
			wantError(t, err, errors.ErrUnsupported)
			wantUsable(t, a, b)
			return
		}
		check(t, err)
		missed, err := a.Conn.CompareAndSwap(ctx, word, 40, 1)
		check(t, err)
		swapped, err := a.Conn.CompareAndSwap(ctx, word, 42, 1<<60)
		check(t, err)
		if now := binary.NativeEndian.Uint64(local.Bytes()); prev != 40 || missed != 42 || swapped != 42 || now != 1<<60 {
			t.Fatalf("got %d, %d, %d, and the word holds %d", prev, missed, swapped, now)
		}
		_, _, wide := share(t, b, a, make([]byte, 16), mr.Read|mr.Atomic)
		for _, bad := range []mr.RemoteMemoryRegion{slice(t, wide, 4, 8), slice(t, wide, 8, 4)} {
			_, err = a.Conn.FetchAdd(ctx, bad, 1)
			wantError(t, err, mr.ErrOutOfRange)
		}
		_, _, plain := share(t, b, a, make([]byte, 8), mr.Read|mr.Write)
		_, err = a.Conn.FetchAdd(ctx, plain, 1)
		wantError(t, err, mr.ErrAccess)
	})
}

func TestMistakesAreRefusedAndHarmNothing(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		a, b := rdmatest.Pair(t, cfg)
		c, d := rdmatest.Pair(t, cfg)
		ctx := testenv.Context(t)
		target, lease, remote := share(t, b, a, make([]byte, 64), mr.Read|mr.Write)
		_, _, readOnly := share(t, b, a, make([]byte, 64), mr.Read)
		_, _, writeOnly := share(t, b, a, make([]byte, 64), mr.Write)
		_, otherLease, other := share(t, d, c, make([]byte, 64), mr.Write)
		_, endedLease, ended := share(t, b, a, make([]byte, 64), mr.Write)
		check(t, endedLease.Revoke(ctx))
		good, freed := region(t, a.Runtime, pattern(1, 64)), region(t, a.Runtime, make([]byte, 64))
		check(t, freed.Free())
		damaged := lease.Token()
		damaged[20] ^= 1

		borrow := func(c *runtime.Conn, token mr.Token) error { _, err := c.Borrow(token); return err }
		lend := func(r mr.LocalMemoryRegion, access mr.Access) error {
			_, err := a.Conn.Lend(ctx, r, access, 0)
			return err
		}
		_, negativeTTL := a.Conn.Lend(ctx, good, mr.Read, -1)
		_, negativeAlloc := a.Runtime.Alloc(-1)
		_, negativeRemote := a.Conn.AllocRemote(ctx, -1)
		_, claimOfLend := b.Conn.Claim(ctx, lease.Token())
		for name, c := range map[string][2]error{
			"past the end":            {a.Conn.Write(ctx, remote, good, slice(t, good, 0, 1)), mr.ErrOutOfRange},
			"read past the end":       {a.Conn.Read(ctx, slice(t, remote, 1, 63), good), mr.ErrOutOfRange},
			"write without the right": {a.Conn.Write(ctx, readOnly, good), mr.ErrAccess},
			"read without the right":  {a.Conn.Read(ctx, writeOnly, good), mr.ErrAccess},
			"write of freed":          {a.Conn.Write(ctx, remote, slice(t, good, 0, 0), freed), mr.ErrFreed},
			"send of freed":           {a.Conn.Send(ctx, freed), mr.ErrFreed},
			"send of zero":            {a.Conn.Send(ctx, mr.LocalMemoryRegion{}), mr.ErrFreed},
			"lend of freed":           {lend(freed, mr.Read), mr.ErrFreed},
			"lend with no rights":     {lend(good, 0), mr.ErrAccess},
			"lend with odd rights":    {lend(good, 0x80), mr.ErrAccess},
			"negative ttl":            {negativeTTL, mr.ErrOutOfRange},
			"negative size":           {negativeAlloc, mr.ErrOutOfRange},
			"negative remote size":    {negativeRemote, mr.ErrOutOfRange},
			"zero remote":             {a.Conn.Write(ctx, mr.RemoteMemoryRegion{}, good), mr.ErrBadToken},
			"foreign remote":          {a.Conn.Write(ctx, mr.NewRemote(4096, 64, 1, mr.Write), good), mr.ErrBadToken},
			"another's remote":        {a.Conn.Write(ctx, other, good), mr.ErrBadToken},
			"revoked":                 {a.Conn.Write(ctx, ended, good), mr.ErrRevoked},
			"revoked token":           {borrow(a.Conn, endedLease.Token()), mr.ErrRevoked},
			"damaged token":           {borrow(a.Conn, damaged), mr.ErrBadToken},
			"no token":                {borrow(a.Conn, nil), mr.ErrBadToken},
			"another's token":         {borrow(a.Conn, otherLease.Token()), mr.ErrBadToken},
			"own token":               {borrow(b.Conn, lease.Token()), mr.ErrBadToken},
			"claim of a Lend":         {claimOfLend, mr.ErrBadToken},
		} {
			if !errors.Is(c[0], c[1]) {
				t.Errorf("%s: got %v, want %v", name, c[0], c[1])
			}
		}
		wantUsable(t, a, b)
		wantBytes(t, target.Bytes(), make([]byte, 64))
		wantBytes(t, good.Bytes(), pattern(1, 64))
	})
}

// The memory is registered already, and has a new owner, so only the handle's generation tells.
func TestStaleHandleNeverReachesTheNextOwnersBytes(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx := testenv.Context(t)
		target, _, remote := share(t, b, a, make([]byte, 64), mr.Read|mr.Write)
		stale := region(t, a.Runtime, pattern(1, 64))
		check(t, a.Conn.Write(ctx, remote, stale))
		check(t, stale.Free())
		next := region(t, a.Runtime, pattern(2, 64))
		wantError(t, a.Conn.Write(ctx, remote, stale), mr.ErrFreed)
		wantError(t, a.Conn.Read(ctx, remote, stale), mr.ErrFreed)
		wantError(t, a.Conn.Send(ctx, stale), mr.ErrFreed)
		for _, f := range []*pollers.Future{
			a.Conn.WriteAsync(ctx, remote, stale), a.Conn.ReadAsync(ctx, remote, stale), a.Conn.SendAsync(ctx, stale),
			a.Conn.ReadBatch(ctx, []runtime.Transfer{{Local: stale, Remote: remote}}),
		} {
			_, err := f.Wait(ctx)
			wantError(t, err, mr.ErrFreed)
		}
		wantUsable(t, a, b)
		wantBytes(t, target.Bytes(), pattern(1, 64))
		wantBytes(t, next.Bytes(), pattern(2, 64))
	})
}

func TestRegisteredHeapMemory(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx := testenv.Context(t)
		data, landing := pattern(3, 100_000), make([]byte, 100_000)
		src, err := a.Runtime.Register(data)
		check(t, err)
		dst, err := b.Runtime.Register(landing)
		check(t, err)
		lease, err := b.Conn.Lend(ctx, dst, mr.Write, 0)
		check(t, err)
		remote, err := a.Conn.Borrow(lease.Token())
		check(t, err)
		check(t, a.Conn.Write(ctx, remote, src))
		check(t, a.Conn.Send(ctx, src))
		wantMessage(t, b.Conn, data)
		for _, r := range []mr.LocalMemoryRegion{src, dst} {
			check(t, r.Free())
			check(t, r.Settle(ctx))
		}
		wantBytes(t, landing, data)
		wantError(t, a.Conn.Write(ctx, remote), mr.ErrRevoked)
	})
}

func TestCancelledBatchGuardsItsPartsAndNotTheGaps(t *testing.T) {
	eachFaultyPair(t, func(t *testing.T, a, b rdmatest.End) {
		ctx, data := testenv.Context(t), pattern(1, 400)
		_, _, remote := share(t, a, b, data, mr.Read)
		first, second := region(t, b.Runtime, make([]byte, 400)), region(t, b.Runtime, make([]byte, 400))
		check(t, errors.Join(b.Conn.Read(ctx, remote, first), b.Conn.Read(ctx, remote, second))) // they are pinned now
		parts := append(piecesOf(t, first, run{200, 100}, run{0, 100}), piecesOf(t, second, run{0, 100}, run{300, 100})...)
		var batch []runtime.Transfer
		for i, part := range parts {
			batch = append(batch, runtime.Transfer{Local: part, Remote: slice(t, remote, 100*i, 100)})
		}
		release := rdmatest.Hold(t, b.Conn)
		read := b.Conn.ReadBatch(ctx, batch)
		_, err := read.Wait(overContext())
		wantError(t, err, runtime.ErrInFlight)
		for _, part := range parts {
			wantError(t, part.Settle(overContext()), context.Canceled)
		}
		for _, gap := range append(piecesOf(t, first, run{100, 100}, run{300, 100}), piecesOf(t, second, run{100, 200})...) {
			check(t, gap.Settle(overContext()))
		}
		release()
		check(t, errors.Join(first.Settle(ctx), second.Settle(ctx)))
		wantBytes(t, joined(parts), data)
	})
}
