package credit

import (
	"errors"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// end is the least that a connection does with an Account.
type end struct {
	Account
	wire    []frame // on their way here
	held    []int   // the sizes of messages that are stuck in slots
	queued  []int   // and of those that wait for the application
	starved bool
}

type frame struct {
	returns wire.Returns
	size    int // -1: not a message
}

func (e *end) send(to *end, size int) { to.wire = append(to.wire, frame{e.Send(), size}) }

func (e *end) update(to *end) {
	if (e.UpdateDue() || e.PeerIsBlocked()) && e.CanSend(1, Control) {
		e.send(to, -1)
	}
}

func (e *end) deliver(t *rapid.T, from *end) {
	f := e.wire[0]
	e.wire = e.wire[1:]
	err := e.Receive(f.returns)
	if f.size < 0 {
		e.Reposted(1)
	} else {
		err, e.held = errors.Join(err, e.Arrive(f.size)), append(e.held, f.size)
	}
	if err != nil || len(e.held) > Slots-int(Message) {
		t.Fatalf("an honest peer was refused, or holds %d slots: %v", len(e.held), err)
	}
	e.takeIn(from)
}

func (e *end) takeIn(from *end) {
	if !e.starved {
		e.Reposted(len(e.held))
		e.queued, e.held = append(e.queued, e.held...), nil
	}
	e.update(from)
}

func (e *end) consume(from *end) {
	e.Consume(e.queued[0])
	e.queued = e.queued[1:]
	e.update(from)
}

// settle delivers until both ends fall silent, which they must.
func settle(t *rapid.T, a, b *end) {
	for steps := 0; len(a.wire)+len(b.wire) > 0; steps++ {
		if steps > 10*Slots {
			t.Fatal("the ends answer each other for ever")
		}
		if len(a.wire) > 0 {
			a.deliver(t, b)
		} else {
			b.deliver(t, a)
		}
	}
}

func TestCreditsNeitherOverrunNorStall(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := new(end), new(end)
		for range 300 {
			if rapid.Bool().Draw(t, "swap") {
				a, b = b, a
			}
			op, size := rapid.IntRange(0, 4).Draw(t, "op"), rapid.SampledFrom([]int{0, 1, 2000, 1 << 20, 1 << 30}).Draw(t, "size")
			for range rapid.IntRange(1, Slots).Draw(t, "times") {
				switch {
				case op == 0 && a.CanAdmit() && a.CanSend(1, Message):
					a.Admit(size)
					a.send(b, size)
				case op == 1 && a.CanSend(1, Control):
					a.send(b, -1)
				case op == 2 && len(a.wire) > 0:
					a.deliver(t, b)
				case op == 3 && len(a.queued) > 0:
					a.consume(b)
				case op == 4:
					a.starved = !a.starved
					a.takeIn(b)
				}
			}
		}
		settle(t, a, b)
		if !a.CanSend(1, Chunk) || !b.CanSend(1, Chunk) {
			t.Fatal("messages that are stuck block other traffic")
		}
		for _, e := range [][2]*end{{a, b}, {b, a}} {
			e[0].starved = false
			for e[0].takeIn(e[1]); len(e[0].queued) > 0; {
				e[0].consume(e[1])
			}
		}
		settle(t, a, b)
		for _, e := range []*end{a, b} {
			if !e.CanAdmit() || !e.CanSend(wire.MaxEagerFrames, Message) {
				t.Fatalf("an idle end cannot send: %+v", e.Account)
			}
		}
	})
}

func TestDishonestPeerIsRefused(t *testing.T) {
	for _, r := range []wire.Returns{{Slots: 1}, {Messages: 1}, {Bytes: 1}} {
		if err := new(Account).Receive(r); !errors.Is(err, errOverpaid) {
			t.Errorf("%+v: got %v", r, err)
		}
	}
	accepted := func(step func(*Account) error) (n int) {
		for a := new(Account); step(a) == nil; {
			n++
		}
		return n
	}
	frames := accepted(func(a *Account) error { return a.Receive(wire.Returns{}) })
	empty := accepted(func(a *Account) error { return a.Arrive(0) })
	large := accepted(func(a *Account) error { return a.Arrive(WindowBytes) })
	if frames != Slots || empty != WindowMessages || large != 1 {
		t.Fatalf("it took %d frames, %d empty messages and %d large ones", frames, empty, large)
	}
}
