package rpc

import (
	"context"
	"errors"
	goruntime "runtime"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	// fullOutbox is how many unsent bytes make an outbox full.
	fullOutbox = 4 << 20
	// A goroutine with work of its own sends this many messages for others.
	flushRounds = 4
)

// outbox is the sending half of a connection. It packs frames into messages, which
// whoever put the first one sends: a lone caller involves no other goroutine.
type outbox struct {
	conn   *runtime.Conn
	limit  int    // of a frame
	onRoom func() // if set, is called when the outbox stops being full

	mu       sync.Mutex
	queue    fifo.Queue[message]
	sending  message // is sent again if a context ended before any of it was posted
	flushing bool
	broken   bool
	emptied  chan struct{} // of a goroutine in drain

	bytes  atomic.Int64 // queued or being sent
	frames atomic.Int64 // queued
}

type message struct {
	*buffer
	frames int
}

func (o *outbox) full() bool { return o.bytes.Load() >= fullOutbox }

// put copies f, which is within the limit, to the end of the queue.
func (o *outbox) put(f *rpcwire.Frame) {
	size := f.Size()
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.broken {
		return
	}
	packed := min(o.limit, rpcwire.MaxPacked)
	if n := o.queue.Len(); n == 0 || len(o.queue.At(n-1).bytes)+size > packed {
		o.queue.Push(message{buffer: newBuffer(max(size, packed))})
	}
	m := o.queue.At(o.queue.Len() - 1)
	m.bytes = f.Append(m.bytes)
	m.frames++
	o.frames.Add(1)
	o.bytes.Add(int64(size))
}

// putText is put for a frame whose data may be cut short.
func (o *outbox) putText(f *rpcwire.Frame) {
	if excess := f.Size() - o.limit; excess > 0 {
		f.Data = f.Data[:len(f.Data)-excess]
	}
	o.put(f)
}

// flush sends what is queued, unless another goroutine is doing so. If ctx ends,
// the work goes on in the background. With yield, goroutines that are about to
// put frames get the chance to share a message.
func (o *outbox) flush(ctx context.Context, yield bool) {
	if !o.claim() {
		return
	}
	if yield {
		goruntime.Gosched()
	}
	for range flushRounds {
		if !o.sendNext(ctx) {
			return
		}
	}
	go o.sendAll()
}

// flushLater is flush for a goroutine that must not wait.
func (o *outbox) flushLater() {
	if o.claim() {
		go o.sendAll()
	}
}

// claim reports whether the caller is now the one that sends.
func (o *outbox) claim() bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.flushing || o.queue.Len() == 0 {
		return false
	}
	o.flushing = true
	return true
}

func (o *outbox) sendAll() {
	for more := true; more; {
		more = o.sendNext(context.Background())
	}
}

// sendNext sends one message, and gives up the claim unless there are more.
func (o *outbox) sendNext(ctx context.Context) (more bool) {
	if o.sending.buffer == nil {
		o.mu.Lock()
		o.sending = o.queue.Pop()
		o.mu.Unlock()
		o.frames.Add(-int64(o.sending.frames))
	}
	err := o.conn.SendBytes(ctx, o.sending.bytes)
	interrupted := err != nil && errors.Is(err, ctx.Err())
	if interrupted && !errors.Is(err, runtime.ErrInFlight) {
		return true
	}
	o.sent()

	o.mu.Lock()
	defer o.mu.Unlock()
	if err != nil && !interrupted {
		// The connection has ended, which its reader will report.
		o.broken, o.queue = true, fifo.Queue[message]{}
	}
	if o.flushing = o.queue.Len() > 0; !o.flushing && o.emptied != nil {
		close(o.emptied)
		o.emptied = nil
	}
	return o.flushing
}

func (o *outbox) sent() {
	size := int64(len(o.sending.bytes))
	o.sending.free()
	o.sending = message{}
	if left := o.bytes.Add(-size); o.onRoom != nil && left < fullOutbox && left+size >= fullOutbox {
		o.onRoom()
	}
}

// drain waits until everything has been sent, the connection has ended, or ctx has.
func (o *outbox) drain(ctx context.Context) {
	o.flushLater()
	emptied := make(chan struct{})
	o.mu.Lock()
	if o.flushing {
		o.emptied = emptied
	} else {
		close(emptied)
	}
	o.mu.Unlock()
	select {
	case <-emptied:
	case <-ctx.Done():
	}
}
