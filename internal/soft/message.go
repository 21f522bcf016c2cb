package soft

import (
	"io"
	"sync"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// operations describes each opcode.
var operations = [...]struct {
	did      driver.CompletionOp
	need     driver.Access // of the peer's queue pair and memory
	receives bool          // it uses up one of the peer's receives
}{
	driver.OpWrite:          {driver.DidWrite, driver.RemoteWrite, false},
	driver.OpWriteImm:       {driver.DidWrite, driver.RemoteWrite, true},
	driver.OpSend:           {driver.DidSend, 0, true},
	driver.OpSendImm:        {driver.DidSend, 0, true},
	driver.OpRead:           {driver.DidRead, driver.RemoteRead, false},
	driver.OpCompareAndSwap: {driver.DidCompareAndSwap, driver.RemoteAtomic, false},
	driver.OpFetchAdd:       {driver.DidFetchAdd, driver.RemoteAtomic, false},
	driver.OpInvalidate:     {driver.DidInvalidate, 0, false},
	driver.OpBind:           {driver.DidBind, 0, false},
	driver.OpSendInvalidate: {driver.DidSend, 0, true},
}

// header is what a request asks of its peer.
type header struct {
	Serial              uint64 // tells it from the queue pair's other requests
	Addr, Operand, Swap uint64
	Route               uint64 // the queue key on UD, the access key on DC
	Dest, Source, PSN   uint32
	Length, Key, Imm    uint32
	Type                driver.QPType // the requester's
	Op                  driver.Opcode
	Flags               driver.SendFlags
	Reads               uint8 // and atomics that a card would have in flight, with this one
	_                   uint32
}

func (h *header) local() bool    { return h.Op == driver.OpBind || h.Op == driver.OpInvalidate }
func (h *header) atomic() bool   { return h.Op == driver.OpCompareAndSwap || h.Op == driver.OpFetchAdd }
func (h *header) fetches() bool  { return h.Op == driver.OpRead || h.atomic() }
func (h *header) reliable() bool { return h.Type == driver.RC || h.Type == driver.DCInitiator }

// offered reports whether the type of queue pair has the operation.
func (h *header) offered() bool {
	switch h.Type {
	case driver.RC:
		return h.Op <= driver.OpSendInvalidate
	case driver.UC:
		return h.Op <= driver.OpSendImm || h.local()
	case driver.UD:
		return h.Op == driver.OpSend || h.Op == driver.OpSendImm
	default:
		return h.Type == driver.DCInitiator && h.Op <= driver.OpSendInvalidate && !h.local()
	}
}

// valid reports whether a queue pair could have sent h.
func (h *header) valid() bool {
	return h.offered() && !h.local() && h.Length <= maxMessage && (!h.atomic() || h.Length == 8)
}

// verdict is the status that a responder gives a request.
type verdict struct {
	Status   driver.Status
	RNRTimer uint8
}

// The requester tries again after these, and they become its status only when it gives up.
const (
	unheard  = driver.RetriesExceeded
	notReady = driver.RNRRetriesExceeded
)

// message is a whole request on its way to the responder, who makes it the answer.
type message struct {
	header
	verdict
	data []byte // of a send or a write; in an answer, what a read or an atomic fetched
}

var messages = sync.Pool{New: func() any { return new(message) }}

func newMessage() *message { return messages.Get().(*message) }

func (m *message) free() { messages.Put(m) }

// makeRoom gives data the header's length, and leaves any bytes in it.
func (m *message) makeRoom() []byte {
	if uint(cap(m.data)) < uint(m.Length) {
		m.data = make([]byte, m.Length)
	}
	m.data = m.data[:m.Length]
	return m.data
}

// bytesOf views a struct of integers. A link stays on one host, so it needs no byte order.
func bytesOf[T any](p *T) []byte { return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p)) }

// direction is which way a message crosses a link.
type direction bool

const asking, answering direction = true, false

func (m *message) hasData(d direction) bool {
	if d == asking {
		return !m.fetches()
	}
	return m.fetches() && m.Status == driver.Success
}

func (m *message) write(w io.Writer, d direction) error {
	_, err := w.Write(bytesOf(&m.header))
	if err == nil && d == answering {
		_, err = w.Write(bytesOf(&m.verdict))
	}
	if err == nil && m.hasData(d) && m.Length > 0 {
		_, err = w.Write(m.data)
	}
	return err
}

// readMessages lends use each message, until r ends or gives what no queue pair would send.
func readMessages(r io.Reader, d direction, use func(*message)) {
	fill := func(b []byte) bool {
		_, err := io.ReadFull(r, b)
		return err == nil
	}
	for h := new(header); fill(bytesOf(h)) && h.valid(); {
		m := newMessage()
		if m.header = *h; d == answering && !fill(bytesOf(&m.verdict)) || m.hasData(d) && !fill(m.makeRoom()) {
			return
		}
		use(m)
		m.free()
	}
}
