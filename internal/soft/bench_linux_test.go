package soft

import (
	"crypto/rand"
	"fmt"
	"io"
	"runtime"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// spinner drives an end as a waiter that never sleeps does.
type spinner struct {
	*end
	send            [1]driver.SendRequest
	recv            [1]driver.RecvRequest
	into            [32]driver.Completion
	sent, delivered int
}

const benchReceives = 48

func newSpinner(e *end, size int) *spinner {
	const apart = 4096 // so that the ends share no cache line
	s, src, dst := &spinner{end: e}, e.memory(size+apart).fill(1), e.memory(size+apart)
	s.send[0] = driver.SendRequest{Op: driver.OpSend, SGEs: []driver.SGE{src.sge(0, size)}}
	s.recv[0].SGEs = []driver.SGE{dst.sge(0, size)}
	for range benchReceives {
		must(e.qp.PostRecv(s.recv[:]))
	}
	return s
}

// post sends a message; one in 16 is signalled.
func (s *spinner) post() {
	r := &s.send[0]
	if r.Flags = 0; r.SGEs[0].Len <= maxInline {
		r.Flags = driver.Inline
	}
	if s.sent++; s.sent%16 == 0 {
		r.Flags |= driver.Signaled
	}
	s.end.post(s.send[:]...)
}

// await polls until n messages have arrived.
func (s *spinner) await(n int) {
	for polls := 1; s.delivered < n; polls++ {
		for _, c := range s.into[:must(s.cq.Poll(s.into[:]))] {
			if c.Status != driver.Success {
				panic(c)
			}
			if c.Op == driver.DidRecv {
				s.delivered++
				must(s.qp.PostRecv(s.recv[:]))
			}
		}
		if s.link.polled == nil || polls%4096 == 0 {
			runtime.Gosched()
		}
	}
}

// exchangeMessages sends b.N messages, each window of which is answered by one.
func exchangeMessages(b *testing.B, from, to *spinner, window int) {
	b.Helper()
	rounds := (b.N + window - 1) / window
	ahead := min(window-1, 1)
	var peer sync.WaitGroup
	b.ResetTimer()
	peer.Go(func() {
		for i := 1; i <= rounds; i++ {
			to.await(i * window)
			to.post()
		}
	})
	for i := 1; i <= rounds; i++ {
		for range window {
			from.post()
		}
		from.await(i - ahead)
	}
	from.await(rounds)
	peer.Wait()
}

func BenchmarkRoundTrip(b *testing.B) {
	for _, name := range []string{"socket", "conn", "shared"} {
		for _, idle := range []int{0, 200} {
			b.Run(fmt.Sprintf("%s/idle=%d", name, idle), func(b *testing.B) {
				from, to := linkers[name].pair(b)
				for range idle {
					linkers[name].between(from.another(), to.another())
				}
				exchangeMessages(b, newSpinner(from, 80), newSpinner(to, 80), 1)
			})
		}
	}
	b.Run("plain socket", func(b *testing.B) {
		c, peer := tcpPair()
		defer c.Close()
		go func() {
			defer peer.Close()
			_, _ = io.Copy(struct{ io.Writer }{peer}, struct{ io.Reader }{peer}) // ends with the benchmark
		}()
		for buf := make([]byte, 80); b.Loop(); {
			must(c.Write(buf))
			must(io.ReadFull(c, buf))
		}
	})
}

func BenchmarkStream(b *testing.B) {
	for _, name := range []string{"socket", "conn", "shared", "ring"} {
		for _, size := range []int{80, 8 << 10, 16 << 10, 64 << 10, 1 << 20} {
			b.Run(fmt.Sprintf("%s/%d", name, size), func(b *testing.B) {
				from, to := linkers[name].pair(b)
				sender, receiver := newSpinner(from, size), newSpinner(to, size)
				receiver.send[0].SGEs[0].Len = 8
				b.SetBytes(int64(size))
				exchangeMessages(b, sender, receiver, benchReceives/2)
			})
		}
	}
	b.Run("plain socket/1048576", func(b *testing.B) {
		c, peer := tcpPair()
		defer c.Close()
		src, dst := make([]byte, 1<<20), make([]byte, 1<<20)
		must(rand.Read(src))
		go func() {
			defer peer.Close()
			for err := error(nil); err == nil; {
				_, err = io.ReadFull(peer, dst)
			}
		}()
		for b.SetBytes(int64(len(src))); b.Loop(); {
			must(c.Write(src))
		}
	})
}

// BenchmarkOwnCost is a round trip on one processor, with no cache line in transit.
func BenchmarkOwnCost(b *testing.B) {
	a, peer := linker(overShared).pair(b)
	from, to := newSpinner(a, 80), newSpinner(peer, 80)
	for i := 1; b.Loop(); i++ {
		from.post()
		to.await(i)
		from, to = to, from
		from.post()
		to.await(i)
		from, to = to, from
	}
}

func BenchmarkEmptyPoll(b *testing.B) {
	for _, name := range []string{"socket", "shared"} {
		b.Run(name, func(b *testing.B) {
			a, _ := linkers[name].pair(b)
			a.post(driver.SendRequest{Flags: driver.Signaled})
			a.next(driver.Success)
			for into := make([]driver.Completion, 1); b.Loop(); {
				must(a.cq.Poll(into))
			}
		})
	}
}
