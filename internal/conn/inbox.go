package conn

import (
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

const (
	// Messages are moved out of the store once it leaves the peer too little room for
	// its largest, and then enough of them for the credit to be worth a frame.
	storeHigh = credit.Room - credit.MaxUnasked
	storeLow  = storeHigh / 2

	memoryRetryDelay = 10 * time.Millisecond
)

// message is an entry of the inbox.
type message struct {
	size    int
	region  mem.Local // once it is housed
	large   *arrival  // until its bytes have come
	pending bool      // they are on their way
}

func (in *receiver) first() *message { return in.inbox.At(0) }

func (in *receiver) firstIsHoused() bool { return in.housed > 0 }

// receivable reports whether a Recv would return at once with the first message, or
// with the news that there is no memory for it.
func (in *receiver) receivable() bool {
	m := in.first()
	return !m.pending && !in.claimed && (m.large == nil || in.c.life.running() && in.pulling.message == nil)
}

// begin takes the first frame of a message that comes unasked.
func (in *receiver) begin(size uint64, data []byte) error {
	if n := uint64(len(data)); size < n || size > max(n, credit.MaxUnasked) {
		return fmt.Errorf("it began a message of %d bytes", size)
	}
	m := message{size: int(size)}
	if err := in.admit(size, m.size); err != nil {
		return err
	}
	var place []byte
	if m.size > smallMessage && in.houseAll() {
		var err error
		if m.region, err = in.c.env.Heap.AllocInternal(m.size); err == nil {
			place = m.region.Bytes()
			in.housed++
			in.c.line.arrived.Vacate(m.size)
		}
	}
	if place == nil {
		place = in.store.add(m.size)
	}
	in.c.counters.BytesCopied += size
	if m.pending = copy(place, data) < m.size; m.pending {
		in.missing = place[len(data):]
	}
	in.inbox.Push(m)
	return nil
}

func (in *receiver) moreArrived(data []byte) error {
	if len(data) == 0 || len(data) > len(in.missing) {
		return errors.New("it continued a message past its end")
	}
	if in.missing = in.missing[copy(in.missing, data):]; len(in.missing) == 0 {
		in.missing, in.inbox.At(in.inbox.Len()-1).pending = nil, false
	}
	return nil
}

func (in *receiver) dropArrived() error {
	if in.missing == nil {
		return errors.New("it withdrew a message that it had not begun")
	}
	last := in.inbox.Len() - 1
	size := in.inbox.At(last).size
	if in.missing = nil; last >= in.housed {
		in.store.dropLast(size)
		in.c.line.arrived.Vacate(size)
	}
	in.remove(last)
	in.c.line.arrived.Consume(size)
	return nil
}

// remove frees a message that nobody will receive, apart from its bytes in the store.
func (in *receiver) remove(i int) {
	if m := in.inbox.Remove(i); i < in.housed {
		in.housed--
		_ = m.region.Free()
	}
}

// advance houses the messages that need it, and wakes a receiver if there is one for it.
func (in *receiver) advance() {
	if in.inbox.Len() == 0 {
		return
	}
	if in.ungranted != nil {
		in.grant()
	}
	switch {
	case in.discarding:
		in.dropUnhoused()
	case !in.waiters.Empty() && in.receivable() && in.asksHeld == 0:
	case in.store.len() > storeHigh:
		in.houseWhile(func() bool { return in.asksHeld > 0 || in.store.len() > storeLow })
	case in.asksHeld > 0:
		in.houseWhile(func() bool { return in.asksHeld > 0 })
	}
	if !in.waiters.Empty() && in.inbox.Len() > 0 && in.receivable() {
		in.waiters.call() // it advances again when it has taken its message
	}
}

// houseWhile goes strictly in order, so that a later message never takes the memory that an earlier one needs.
func (in *receiver) houseWhile(needed func() bool) {
	for in.housed < in.inbox.Len() && in.c.life.running() && needed() {
		if m := in.inbox.At(in.housed); m.pending || m.large != nil && !in.canGrant() {
			return
		}
		if in.noMemory = in.noMemory || in.houseNext() != nil; in.noMemory {
			in.c.catchUpIn(memoryRetryDelay)
			return
		}
	}
}

func (in *receiver) houseAll() bool {
	in.houseWhile(func() bool { return !in.discarding })
	return in.housed == in.inbox.Len() && !in.discarding
}

func (in *receiver) retry() { in.noMemory = false }

// houseNext gives memory to the first message that has none.
func (in *receiver) houseNext() (err error) {
	m := in.inbox.At(in.housed)
	if m.region, err = in.c.env.Heap.AllocInternal(m.size); err != nil {
		return err
	}
	if in.housed++; m.large != nil {
		in.accept(m)
	} else {
		in.c.counters.BytesCopied += uint64(copy(m.region.Bytes(), in.unstore(m.size)))
	}
	return nil
}

// unstore returns the store's first bytes, which are good until the next message arrives.
func (in *receiver) unstore(size int) []byte {
	in.c.line.arrived.Vacate(size)
	return in.store.take(size)
}

// takeRegion receives the first message, which is housed.
func (in *receiver) takeRegion() mem.Local {
	m := in.inbox.Pop()
	in.housed, in.noMemory = in.housed-1, false
	in.received(m.size)
	return m.region
}

// takeStored receives the first message, which is in the store, into p.
func (in *receiver) takeStored(p []byte) (int, error) {
	size := in.first().size
	if !guard.Copy(p, in.store.peek(size)) {
		return -1, mem.ErrGone
	}
	in.dropStored()
	return size, nil
}

// dropStored follows the copying of the first message out of the store.
func (in *receiver) dropStored() {
	size := in.inbox.Pop().size
	in.unstore(size)
	in.received(size)
}

// dropUnhoused keeps messages that nobody will receive from holding up the peer's Close.
func (in *receiver) dropUnhoused() {
	for in.housed > 0 && !in.first().pending {
		in.remove(0)
	}
	for in.housed < in.inbox.Len() && !in.inbox.At(in.housed).pending {
		if m := in.inbox.At(in.housed); m.large != nil {
			in.answer(in.housed, wire.Dropped)
		} else {
			in.unstore(m.size)
			in.remove(in.housed)
		}
	}
}

func (in *receiver) isInsideMessage() bool { return in.missing != nil }

func (in *receiver) isArriving() bool { return in.arriving > 0 }

// isWhole reports whether no message is partly here.
func (in *receiver) isWhole() bool { return in.missing == nil && in.arriving+in.asksHeld == 0 }

// awaitsBytes reports whether the peer has all that it needs to finish some message.
func (in *receiver) awaitsBytes() bool { return in.missing != nil || in.arriving > 0 }

// end follows the closing of the rail. It keeps the messages up to the first that did not
// arrive whole, and reports whether that is all of them.
func (in *receiver) end() (whole bool) {
	whole = in.isWhole()
	in.endPull(errPullBroken)
	gap := in.inbox.Index(func(m *message) bool { return m.pending || m.large != nil })
	for gap >= 0 && in.inbox.Len() > gap {
		if a := in.inbox.At(gap).large; a != nil {
			a.letGo()
		}
		in.remove(gap)
	}
	in.missing, in.largeArrivals = nil, largeArrivals{}
	in.narrow()
	in.waiters.callAll()
	return whole
}

// isEmpty reports whether nothing is left to be received.
func (in *receiver) isEmpty() bool { return in.inbox.Len() == 0 }

// idle frees what a burst of messages has left.
func (in *receiver) idle() {
	if in.inbox.Len() == 0 && in.store.idle() {
		in.inbox = fifo.Queue[message]{}
	}
}

// widen lets the peer have more bytes under way, if it needs that and the runtime can spare it.
func (in *receiver) widen() {
	if l := &in.c.line; l.arrived.Cramped() && in.c.life.running() {
		var ok bool
		if in.collateral, ok = in.c.env.takeWideRoom(); ok {
			l.arrived.Widen()
			l.tell(wire.Frame{Kind: wire.Widen})
		}
	}
}

func (in *receiver) narrowArrived() error {
	if !in.c.line.arrived.Narrow() {
		return errors.New("it gave back room that it did not have, or still uses")
	}
	in.narrow()
	return nil
}

func (in *receiver) narrow() {
	if in.collateral.Len() > 0 {
		in.c.env.returnWideRoom(in.collateral)
		in.collateral = mem.Local{}
	}
}
