package faults

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

// atomicCall is a FetchAdd of operand, or a swap of old for it.
type atomicCall struct {
	swap         bool
	old, operand uint64
}

var wordModel = porcupine.Model{
	Init: func() any { return uint64(0) },
	Step: func(state, input, prev any) (bool, any) {
		word, _ := state.(uint64)
		call, _ := input.(atomicCall)
		if !call.swap {
			word += call.operand
		} else if word == call.old {
			word = call.operand
		}
		return prev == state, word
	},
}

// Three runtimes work on one word of a fourth, with several goroutines each.
func TestAtomicsAreLinearizable(t *testing.T) {
	const peers, goroutinesEach, calls = 3, 3, 100
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		ctx, owner := testenv.Context(t), newRuntime(t, cfg)
		l, word := listen(t, owner), testenv.Region(t, owner, make([]byte, 8))
		var (
			clock     atomic.Int64
			histories [peers * goroutinesEach][]porcupine.Operation
			workers   []func()
		)
		for range peers {
			c := dial(t, newRuntime(t, cfg), l.Addr().String())
			accepted, err := l.Accept(ctx)
			check(t, err)
			lease, err := accepted.Lend(ctx, word, mr.Atomic, 0)
			if !hasAtomics(t, cfg) {
				wantError(t, err, errors.ErrUnsupported)
				return
			}
			check(t, err)
			remote, err := c.Borrow(lease.Token())
			check(t, err)
			for range goroutinesEach {
				id := len(workers)
				workers = append(workers, func() { histories[id] = recordAtomics(ctx, t, c, remote, &clock, id, calls) })
			}
		}
		var wg sync.WaitGroup
		for _, work := range workers {
			wg.Go(work)
		}
		wg.Wait()
		history := slices.Concat(histories[:]...)
		if verdict := porcupine.CheckOperationsTimeout(wordModel, history, time.Minute); verdict != porcupine.Ok {
			t.Fatalf("a history of %d atomics is %s", len(history), verdict)
		}
	})
}

func recordAtomics(ctx context.Context, t *testing.T, c *runtime.Conn, word mr.RemoteMemoryRegion, clock *atomic.Int64, id, calls int) (history []porcupine.Operation) {
	rng, guess := rand.New(rand.NewPCG(uint64(id), 0)), uint64(0)
	for range calls {
		call, start := atomicCall{swap: rng.IntN(2) == 0, old: guess, operand: rng.Uint64()}, clock.Add(1)
		var (
			prev uint64
			err  error
		)
		if call.swap {
			prev, err = c.CompareAndSwap(ctx, word, call.old, call.operand)
			guess = prev
		} else {
			prev, err = c.FetchAdd(ctx, word, call.operand)
			guess = prev + call.operand
		}
		if err != nil {
			t.Error(err)
			break
		}
		history = append(history, porcupine.Operation{ClientId: id, Input: call, Call: start, Output: prev, Return: clock.Add(1)})
	}
	return history
}
