//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	keys    = 6
	absent  = 0
	garbled = math.MaxUint64
	refused = garbled - 1
)

// op is a get if Put is absent. A value is known by its number.
type op struct {
	Key int
	Put uint64
}

func valueOf(number uint64) []byte {
	size := [...]int{16, 900, 3000, 8000}[number%4]
	return append(le.AppendUint64(nil, number), testenv.Pattern(number, size)...)
}

// perform returns the number of the value that the key then has.
func (o op) perform(ctx context.Context, c *Client) (uint64, error) {
	if o.Put != absent {
		err := c.Put(ctx, fmt.Sprint(o.Key), valueOf(o.Put))
		if remote, ok := errors.AsType[*rpc.RemoteError](err); ok && remote.Code == codeBusy {
			return refused, nil
		}
		return o.Put, err
	}
	switch value, err := c.Get(ctx, fmt.Sprint(o.Key)); {
	case errors.Is(err, ErrNotFound):
		return absent, nil
	case err != nil:
		return 0, err
	case len(value) < 8 || !bytes.Equal(value, valueOf(le.Uint64(value))):
		return garbled, nil
	default:
		return le.Uint64(value), nil
	}
}

// model is a register for each key. With evictions, it may also become empty at any time.
func model(evictions bool) porcupine.Model {
	return porcupine.Model{
		Partition: func(history []porcupine.Operation) [][]porcupine.Operation {
			byKey := make([][]porcupine.Operation, keys)
			for _, o := range history {
				byKey[o.Input.(op).Key] = append(byKey[o.Input.(op).Key], o)
			}
			return byKey
		},
		Init: func() any { return uint64(absent) },
		Step: func(state, input, output any) (bool, any) {
			got := output.(uint64)
			if got == refused {
				return true, state
			}
			return input.(op).Put != absent || got == state || evictions && got == absent, got
		},
	}
}

// puppet is a client in a process of its own, which does as its standard input says.
func puppet(addr string) {
	rt, err := runtime.New(runtime.Config{})
	if err != nil {
		log.Fatal(err)
	}
	c, err := Dial(context.Background(), rt, addr)
	for in := json.NewDecoder(os.Stdin); err == nil; {
		var o op
		var got uint64
		if err = in.Decode(&o); err == nil {
			got, err = o.perform(context.Background(), c)
		}
		if err == nil {
			err = json.NewEncoder(os.Stdout).Encode(got)
		}
	}
	log.Fatal(err)
}

type history struct {
	clock, puts atomic.Int64
	mu          sync.Mutex
	ops         []porcupine.Operation
}

// drive records count random operations, or stops at one that fails.
func (h *history) drive(seed uint64, count int, perform func(op) (uint64, error)) (err error) {
	rng := rand.New(rand.NewPCG(seed, 0))
	for done := 0; err == nil && done < count; done++ {
		o := op{Key: min(rng.IntN(keys), rng.IntN(keys))}
		if rng.IntN(5) == 0 {
			o.Put = uint64(h.puts.Add(1))
		}
		entry := porcupine.Operation{Input: o, Call: h.clock.Add(1)}
		entry.Output, err = perform(o)
		entry.Return = h.clock.Add(1)
		if err != nil { // a put may yet take effect, at any time
			entry.Output, entry.Return = o.Put, math.MaxInt64
		}
		if err == nil || o.Put != absent {
			h.mu.Lock()
			h.ops = append(h.ops, entry)
			h.mu.Unlock()
		}
	}
	return err
}

// driveVictim kills a client's process in one of its puts.
func (h *history) driveVictim(t *testing.T, cfg runtime.Config, addr string, started func()) {
	cmd := command(t, cfg, "puppet", addr)
	cmd.Stderr = os.Stderr
	stdin, inErr := cmd.StdinPipe()
	stdout, outErr := cmd.StdoutPipe()
	check(t, errors.Join(inErr, outErr, cmd.Start()))
	puts, results := 0, json.NewDecoder(stdout)
	err := h.drive(99, math.MaxInt, func(o op) (got uint64, err error) {
		if err = json.NewEncoder(stdin).Encode(o); err != nil {
			return 0, err
		}
		if o.Put != absent {
			if puts++; puts == 6 {
				time.Sleep(20 * time.Microsecond)
				check(t, cmd.Process.Kill())
			}
		}
		err = results.Decode(&got)
		started()
		return got, err
	})
	if exit := cmd.Wait(); puts < 6 {
		t.Errorf("the victim ended before it was killed: %v, %v", err, exit)
	}
}

func TestLinearizable(t *testing.T) {
	each := 400
	if testenv.Device() != "" {
		each = 80
	}
	for name, evictions := range map[string]bool{"evictions": true, "no evictions": false} {
		t.Run(name, func(t *testing.T) {
			testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
				memory := 4 << 20
				if evictions {
					memory = minMemory
				}
				s, ctx := startCache(t, cfg, memory), testenv.Context(t)
				var h history
				var clients sync.WaitGroup
				h.driveVictim(t, cfg, s.addr, sync.OnceFunc(func() {
					for i := range uint64(2) {
						c := dial(t, s.clientRT, s.addr)
						for j := range uint64(2) {
							clients.Go(func() {
								if err := h.drive(2*i+j, each, func(o op) (uint64, error) { return o.perform(ctx, c) }); err != nil {
									t.Error(err)
								}
							})
						}
					}
				}))
				// Keys that nobody overwrites, so that a small arena has to evict.
				for c, i := dial(t, s.clientRT, s.addr), 0; s.Stats().Evictions == 0 && i < 4*largestShare; i++ {
					_, err := op{Key: keys + i, Put: 3}.perform(ctx, c)
					check(t, err)
				}
				clients.Wait()

				if result := porcupine.CheckOperationsTimeout(model(evictions), h.ops, testenv.Patience); result != porcupine.Ok {
					t.Errorf("the check of %d operations gave %v", len(h.ops), result)
				}
				testenv.Eventually(t, "nothing is pinned", func() bool { return s.Stats().Pinned == 0 })
				if evicted, reads := s.Stats().Evictions, s.clientRT.Stats().Reads; evictions != (evicted > 0) || reads == 0 {
					t.Errorf("there were %d evictions and %d one-sided reads", evicted, reads)
				}
			})
		})
	}
}
