//go:build linux

package pollers_test

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"syscall"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestMessagesGatherAndScatter(t *testing.T) {
	for _, mode := range []pollers.Mode{pollers.Adaptive, pollers.Sleep, pollers.Busy} {
		t.Run(mode.String(), func(t *testing.T) {
			r := newRig(t, pollers.Config{Mode: mode})
			a, b := r.pair(rdma.QPConfig{})
			src, data := r.filled(3, 0, 5000, 70)
			dst, _ := r.filled(4000, 1, 0, 2000)
			received := b.Recv(r.ctx, dst...)
			r.wantBytes(a.Send(r.ctx, src...), len(data))
			<-received.Done()
			r.wantBytes(received, len(data))
			r.wantData(data, dst...)
		})
	}
}

func TestEmptyRequests(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	for _, list := range []regions{nil, {r.alloc(0)}} {
		received := b.Recv(r.ctx, list...)
		r.wantBytes(a.Send(r.ctx, list...), 0)
		r.wantBytes(received, 0)
		for _, size := range []int{0, 8} {
			remote := r.expose(b, r.alloc(size), mr.Read|mr.Write)
			r.wantBytes(a.Write(r.ctx, remote, list...), 0)
			r.wantBytes(a.Read(r.ctx, remote, list...), 0)
		}
	}
	r.exchange(a, b)

	tooShort := b.Recv(r.ctx)
	a.Send(r.ctx, r.alloc(1))
	r.wantFailure(tooShort)
}

// The lists are longer than one work request, and than the whole queue.
func TestReadsAndWritesOfAnyList(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{SendDepth: 2, SendSGE: 3})
	remote := r.expose(b, r.alloc(1<<16), mr.Read|mr.Write)
	lists := rapid.SliceOfN(rapid.IntRange(0, 1500), 1, 40)
	for seed := range 10 {
		sizes := lists.Example(seed)
		if seed == 0 {
			sizes = slices.Repeat([]int{100}, 41)
		}
		src, data := r.filled(sizes...)
		slices.Reverse(sizes)
		dst, _ := r.filled(sizes...)
		written, read := a.Write(r.ctx, remote, src...), a.Read(r.ctx, remote, dst...)
		r.wantBytes(read, len(data))
		r.wantBytes(written, len(data))
		r.wantData(data, dst...)
	}
}

func TestSizesBeyondTheLargestMessage(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{SendDepth: 2})
	a.LimitMessages(1000)
	src, data := r.filled(4500, 10)
	dst := r.alloc(len(data))
	remote := r.expose(b, r.alloc(len(data)), mr.Read|mr.Write)
	r.wantError(a.Send(r.ctx, src...), syscall.EMSGSIZE)
	r.wantBytes(a.Write(r.ctx, remote, src...), len(data))
	r.wantBytes(a.Read(r.ctx, remote, dst), len(data))
	r.wantData(data, dst)
}

func TestManyCallersShareFewSlots(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{SendDepth: 3})
	var callers sync.WaitGroup
	for range 12 {
		src, dst := r.alloc(8), r.alloc(8)
		remote := r.expose(b, r.alloc(8), mr.Read|mr.Write)
		callers.Go(func() {
			for i := range uint64(20) {
				binary.NativeEndian.PutUint64(src.Bytes(), i)
				written := a.Write(r.ctx, remote, src)
				_, readErr := a.Read(r.ctx, remote, dst).Wait(r.ctx)
				_, err := written.Wait(r.ctx)
				if got := binary.NativeEndian.Uint64(dst.Bytes()); err != nil || readErr != nil || got != i {
					t.Errorf("wrote %d (%v), read %d (%v)", i, err, got, readErr)
					return
				}
			}
		})
	}
	callers.Wait()
}

func TestImmediates(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	src, data := r.filled(20)
	dst, target := r.alloc(20), r.alloc(20)
	send := pollers.Request{Op: rdma.OpSendImm, Imm: 0x01020304}
	write := pollers.Request{Op: rdma.OpWriteImm, Remote: r.expose(b, target, mr.Write)}
	if r.iwarp() {
		r.wantError(a.Post(r.ctx, send, src...), errors.ErrUnsupported)
		r.wantError(a.Post(r.ctx, write, src...), errors.ErrUnsupported)
		return
	}
	first, second := b.Recv(r.ctx, dst), b.Recv(r.ctx)
	r.wantBytes(a.Post(r.ctx, send, src...), 20)
	r.wantBytes(a.Post(r.ctx, write, src...), 20)
	r.want(first, pollers.Result{Bytes: 20, Imm: send.Imm, HasImm: true})
	r.want(second, pollers.Result{Bytes: 20, HasImm: true, Written: true})
	r.wantData(data, dst)
	r.wantData(data, target)
}

func TestAtomics(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{})
	if !r.dev.Attr().Atomics {
		_, err := b.Expose(r.alloc(8), mr.Atomic)
		testenv.WantError(t, err, errors.ErrUnsupported)
		r.wantError(a.Post(r.ctx, pollers.Request{Op: rdma.OpFetchAdd, Remote: mr.NewRemote(8, 8, 1, mr.Atomic)}), errors.ErrUnsupported)
		return
	}
	word := r.expose(b, r.alloc(8), mr.Atomic)
	var adds []*pollers.Future
	for range 5 {
		adds = append(adds, a.Post(r.ctx, pollers.Request{Op: rdma.OpFetchAdd, Remote: word, CompareAdd: 3}))
	}
	for i, f := range adds {
		r.want(f, pollers.Result{Bytes: 8, Prev: uint64(3 * i)})
	}
	swap := pollers.Request{Op: rdma.OpCompareAndSwap, Remote: word, CompareAdd: 15, Swap: 99}
	r.want(a.Post(r.ctx, swap), pollers.Result{Bytes: 8, Prev: 15})
	r.want(a.Post(r.ctx, swap), pollers.Result{Bytes: 8, Prev: 99})
}

func TestInlineAndFence(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{Inline: 32})
	src, data := r.filled(32)
	dst, relay := r.alloc(32), r.alloc(32)
	inline := pollers.Request{Op: rdma.OpSend, Flags: rdma.Inline}
	received := b.Recv(r.ctx, dst)
	a.Post(r.ctx, inline, src...)
	clear(src[0].Bytes())
	r.wantBytes(received, 32)
	r.wantData(data, dst)
	r.wantError(a.Post(r.ctx, inline, r.alloc(a.QP().Capacity().Inline+1)), syscall.EINVAL)

	forwarded := r.alloc(32)
	received = b.Recv(r.ctx, forwarded)
	a.Read(r.ctx, r.expose(b, dst, mr.Read), relay)
	a.Post(r.ctx, pollers.Request{Op: rdma.OpSend, Flags: rdma.Fence}, relay)
	r.wantBytes(received, 32)
	r.wantData(data, forwarded)
}

func TestMistakesLeaveTheQueueUsable(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{SendSGE: 2, RecvSGE: 2})
	ctx, buf, freed := r.ctx, r.alloc(16), r.alloc(16)
	r.check(freed.Free())
	readable := r.expose(b, r.alloc(16), mr.Read)
	add := func(addr uint64) pollers.Request {
		return pollers.Request{Op: rdma.OpFetchAdd, Remote: mr.NewRemote(addr, 8, 1, mr.Atomic)}
	}
	r.wantError(a.Send(ctx, buf, freed), mr.ErrFreed)
	r.wantError(b.Recv(ctx, mr.LocalMemoryRegion{}), mr.ErrFreed)
	r.wantError(a.Send(ctx, buf, buf, buf), syscall.EINVAL)
	r.wantError(b.Recv(ctx, buf, buf, buf), syscall.EINVAL)
	r.wantError(a.Write(ctx, readable, buf), mr.ErrAccess)
	r.wantError(a.Read(ctx, readable, buf, buf), mr.ErrOutOfRange)
	r.wantError(a.Read(ctx, mr.RemoteMemoryRegion{}, buf), mr.ErrBadToken)
	r.wantError(a.Post(ctx, add(4)), mr.ErrOutOfRange)
	r.wantError(a.Post(ctx, add(8), buf), syscall.EINVAL)
	r.wantError(a.Post(ctx, pollers.Request{Op: rdma.OpBind}), errors.ErrUnsupported)
	r.wantError(r.queue(rdma.QPConfig{}).Send(ctx, buf), syscall.EINVAL)
	_, err := a.Expose(buf, 0)
	testenv.WantError(t, err, mr.ErrAccess)
	_, err = a.Expose(freed, mr.Read)
	testenv.WantError(t, err, mr.ErrFreed)
	r.check(buf.Settle(ctx))
	r.exchange(a, b)
}

func TestBadConfigsAndZeroValues(t *testing.T) {
	r := start(t)
	for _, cfg := range []rdma.QPConfig{
		{SendDepth: -1}, {RecvDepth: 1 << 40}, {SendSGE: -1}, {RecvSGE: 1 << 20}, {Type: 9},
		{SendCQ: new(rdma.CQ)}, {SRQ: new(rdma.SRQ)}, {Port: 99},
	} {
		if _, err := r.poller.NewQueue(r.pd, cfg); err == nil {
			t.Errorf("%+v was accepted", cfg)
		}
	}
	_, badMode := pollers.New(pollers.Config{Mode: 7})
	_, noPD := r.poller.NewQueue(nil, rdma.QPConfig{})
	_, noPoller := new(pollers.Poller).NewQueue(r.pd, rdma.QPConfig{})
	_, noQueue := new(pollers.Queue).Send(r.ctx).Wait(r.ctx)
	_, noSRQ := new(pollers.SRQ).Recv(r.ctx).Wait(r.ctx)
	_, noDCT := new(pollers.DCT).Expose(r.alloc(1), mr.Read)
	_, noFuture := new(pollers.Future).Wait(r.ctx)
	if errs := []error{badMode, noPD, noPoller, noQueue, noSRQ, noDCT, noFuture}; slices.Contains(errs, nil) {
		t.Errorf("not all are errors: %v", errs)
	}
	r.check(errors.Join(new(pollers.Poller).Close(), new(pollers.Queue).Close(), new(pollers.Exposure).Close()))
}
