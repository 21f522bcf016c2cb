package credit

import (
	"errors"
	"testing"

	"pgregory.net/rapid"

	"github.com/verbena-rdma/verbena/internal/wire"
)

// end is the least that a connection does with its credit.
type end struct {
	out     Outbound
	in      Inbound
	wire    []frame // on their way here
	stored  []int   // the sizes of messages that take room
	housed  []int   // and of those that have memory
	starved bool
}

type frame struct {
	kind    wire.Kind
	returns wire.Returns
	size    int
}

func unasked(size int) int {
	if size > MaxUnasked {
		return 0
	}
	return size
}

func (e *end) send(to *end, kind wire.Kind, size int) {
	to.wire = append(to.wire, frame{kind, wire.ReturnsOf(wire.Head(kind, e.in.Owed())), size})
	e.in.Paid()
}

func (e *end) deliver(t *rapid.T, from *end) {
	f := e.wire[0]
	e.wire = e.wire[1:]
	err := e.out.Return(f.returns)
	switch f.kind {
	case wire.Message:
		err, e.stored = errors.Join(err, e.in.Check(f.size, unasked(f.size))), append(e.stored, f.size)
		if e.in.Arrive(f.size, unasked(f.size)); e.in.Cramped() {
			e.in.Widen()
			e.send(from, wire.Widen, 0)
		}
	case wire.Widen:
		e.out.Widen()
	case wire.Narrow:
		if !e.in.Narrow() {
			err = errors.Join(err, errors.New("the room could not be narrowed"))
		}
	default:
	}
	if err != nil {
		t.Fatalf("an honest peer was refused: %v", err)
	}
	e.update(from)
}

func (e *end) update(to *end) {
	if !e.starved {
		for _, size := range e.stored {
			e.in.Vacate(unasked(size))
		}
		e.housed, e.stored = append(e.housed, e.stored...), nil
	}
	if e.in.UpdateDue() || e.in.PeerIsBlocked() {
		e.send(to, wire.Ping, 0)
	}
}

func (e *end) consume(from *end) {
	e.in.Consume(e.housed[0])
	e.housed = e.housed[1:]
	e.update(from)
}

func TestCreditsNeitherOverrunNorStall(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := new(end), new(end)
		for range 300 {
			if rapid.Bool().Draw(t, "swap") {
				a, b = b, a
			}
			op, size := rapid.IntRange(0, 4).Draw(t, "op"), rapid.SampledFrom([]int{0, 1, 2000, MaxUnasked, 1 << 20, 1 << 30}).Draw(t, "size")
			for range rapid.IntRange(1, 48).Draw(t, "times") {
				switch {
				case op == 0 && a.out.CanAdmit() && a.out.HasRoom(unasked(size)):
					a.out.Admit(size)
					a.out.Occupy(unasked(size))
					a.send(b, wire.Message, size)
				case op == 1 && a.out.Narrow():
					a.send(b, wire.Narrow, 0)
				case op == 2 && len(a.wire) > 0:
					a.deliver(t, b)
				case op == 3 && len(a.housed) > 0:
					a.consume(b)
				case op == 4:
					a.starved = !a.starved
					a.update(b)
				}
			}
		}
		a.starved, b.starved = false, false
		for quiet := 0; quiet < 2; a, b = b, a {
			if a.update(b); len(a.wire)+len(a.housed) > 0 {
				quiet = -1
			}
			for quiet++; len(a.wire) > 0; {
				a.deliver(t, b)
			}
			for len(a.housed) > 0 {
				a.consume(b)
			}
			if len(b.wire) > 0 {
				quiet = 0
			}
		}
		for _, e := range []*end{a, b} {
			if !e.out.CanAdmit() || !e.out.HasRoom(MaxUnasked) {
				t.Fatalf("an idle end cannot send: %+v", e.out)
			}
		}
	})
}

func TestDishonestPeerIsRefused(t *testing.T) {
	for _, r := range []wire.Returns{{Room: 1}, {Messages: 1}, {Bytes: 1}} {
		if err := new(Outbound).Return(r); !errors.Is(err, errOverpaid) {
			t.Errorf("%+v: got %v", r, err)
		}
	}
	accepted := func(size int) (n int) {
		for in := new(Inbound); in.Check(size, unasked(size)) == nil; n++ {
			in.Arrive(size, unasked(size))
		}
		return n
	}
	if got := [...]int{accepted(0), accepted(MaxUnasked), accepted(WindowBytes)}; got != [...]int{WindowMessages, 2, 1} {
		t.Fatalf("it took %v empty, unasked and large messages", got)
	}
}
