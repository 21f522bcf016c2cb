package soft

import (
	"bytes"
	"sync"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// echo sends each message back, or starts with one, and sleeps whenever it has to wait.
func echo(e *end, wait func([]driver.Completion) (int, error), m *memory, rounds int, starts bool) {
	var into [1]driver.Completion
	r := send(m)
	for i := range 2 * rounds {
		if (i%2 == 0) == starts {
			e.receive(m.all()...)
			e.post(r)
		}
		if _, err := wait(into[:]); err != nil || into[0].Status != driver.Success {
			e.tb.Errorf("step %d: got %+v, %v", i, into, err)
			return
		}
	}
}

func TestSleepersMissNothing(t *testing.T) {
	eachPath(t, func(_ *testing.T, a, b *end) {
		var ends sync.WaitGroup
		ma, mb := a.memory(64), b.memory(64)
		b.receive(mb.all()...)
		for e, m := range map[*end]*memory{a: ma, b: mb} {
			wait := e.sleeper()
			ends.Go(func() { echo(e, wait, m, 500, e == a) })
		}
		ends.Wait()
	})
}

func TestConcurrentSenders(t *testing.T) {
	eachPath(t, func(_ *testing.T, a, b *end) {
		const senders, each = 4, 100
		var group sync.WaitGroup
		for range senders {
			from, to := connectEnds(a.another(), b.another())
			r, dst := send(a.memory(20<<10)), b.memory(20<<10)
			for range each {
				to.receive(dst.all()...)
			}
			group.Go(func() {
				for range each {
					from.post(r)
				}
			})
		}
		for range senders * each {
			a.next(driver.Success)
			b.next(driver.Success)
		}
		group.Wait()
	})
}

var revocations = map[string]func(e *end, m *memory){
	"region":     func(e *end, m *memory) { check(e.tb, m.close()) },
	"queue pair": func(e *end, _ *memory) { e.closeQP() },
}

func TestRevokedMemoryIsLeftAlone(t *testing.T) {
	const size, poison = 4 << 20, 0xff
	for how, revoke := range revocations {
		for name, c := range map[string]struct {
			op       driver.Opcode
			ofSource bool
		}{
			"source of a write": {driver.OpWrite, true}, "target of a write": {driver.OpWrite, false},
			"source of a read": {driver.OpRead, true}, "target of a read": {driver.OpRead, false},
		} {
			t.Run(how+"/"+name, func(t *testing.T) {
				from, to := socketEnds(t)
				src, dst := from.memory(size), to.memory(size)
				owner, revoked := to, dst
				if c.ofSource {
					owner, revoked = from, src
				}
				requester, r := from, access(c.op, src, dst)
				if c.op == driver.OpRead {
					requester, r = to, access(c.op, dst, src)
				}
				requester.post(r)
				revoke(owner, revoked)
				poisoned := bytes.Repeat([]byte{poison}, size)
				copy(revoked.bytes, poisoned)
				if requester.qp != nil {
					requester.until("the end", func() bool { return len(requester.polled) > 0 })
				} else {
					requester.quiet()
				}
				together(func() {
					if c.ofSource && bytes.IndexByte(dst.bytes, poison) >= 0 || !bytes.Equal(revoked.bytes, poisoned) {
						t.Error("revoked memory was used")
					}
				})
			})
		}
	}
}
