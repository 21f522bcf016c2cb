package soft

import (
	"bytes"
	"context"
	"math/rand/v2"
	"runtime"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// One batch a call, so that a bulk send cannot keep the stand-in from other links.
func TestStandInWritesOneBatchForAWriterThatNeverRuns(t *testing.T) {
	a, b := linker(func() (*Link, *Link) {
		la, lb := linkers["conn"]()
		s, _ := la.carrier.(*stream)
		s.running = true // so that its goroutines never start
		return la, lb
	}).pair(t)
	b.receive()
	a.post(emptySend) // waits behind the batch that holds the greeting
	b.quiet()
	if n := b.link.Received(); n != 0 {
		t.Fatalf("%d bytes arrived with nobody to write them", n)
	}
	a.link.StandInForWriter()
	b.until("the greeting", func() bool { return b.link.Received() > 0 })
	b.quiet()
	a.link.StandInForWriter()
	b.next(driver.Success)
}

// The sizes straddle the link's own small buffers, and stand-ins race with the writer.
func TestSmallInlineSendsKeepTheirBytesAndOrder(t *testing.T) {
	eachLink(t, func(t *testing.T, a, b *end) {
		ctx, stop := context.WithCancel(context.Background())
		var standIns sync.WaitGroup
		defer standIns.Wait()
		defer stop()
		for range 2 {
			standIns.Go(func() {
				for ; ctx.Err() == nil; runtime.Gosched() {
					a.link.StandInForWriter()
				}
			})
		}
		const longest, most = 2 * tinyPayloads, 2 * tinyRequests
		random := rand.New(rand.NewPCG(1, 2))
		src, dst := a.memory(most*longest), b.memory(most*longest)
		for round := range 200 {
			sent := bytes.Clone(src.fill(byte(round)).bytes)
			reqs := make([]driver.SendRequest, 1+random.IntN(most))
			for i := range reqs {
				b.receive(dst.sge(i*longest, longest))
				sges := []driver.SGE{src.sge(i*longest, 1+random.IntN(longest))}
				reqs[i] = driver.SendRequest{Op: driver.OpSend, Flags: driver.Signaled | driver.Inline, SGEs: sges}
			}
			a.post(reqs...)
			clear(src.bytes)
			for i, r := range reqs {
				a.next(driver.Success)
				b.next(driver.Success)
				if n := r.SGEs[0].Len; !bytes.Equal(dst.bytes[i*longest:][:n], sent[i*longest:][:n]) {
					t.Fatalf("round %d: message %d of %d bytes is wrong", round, i, n)
				}
			}
		}
	})
}
