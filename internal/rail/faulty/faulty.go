// Package faulty wraps a rail to stall it, cut it, or fail its next request.
package faulty

import (
	"bytes"
	"errors"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/rdma"
)

var errCut = errors.New("the link was cut")

// Rail passes everything on until it is told otherwise. Hold, its release, Cut and
// FailNext are called without the mutex, and do nothing after Close.
type Rail struct {
	inner
	caps rail.Caps

	control sync.Mutex // orders the faults and Close, and comes before the mutex
	closed  bool

	owner     rail.Owner
	holds     int
	output    fifo.Queue[item] // taken during a hold
	input     fifo.Queue[item] // frames that the inner rail could not keep
	heard     uint64           // when the hold began
	midway    bool
	isMessage func(head uint64) bool // set while FailNext is pending
	lost      error                  // nothing more goes out
	cut       bool                   // nor comes in
}

type inner = rail.Rail

// item is an op, or else a frame.
type item struct {
	op   *rail.Op
	head uint64
	body []byte
}

// Wrap is called with the mutex held, and followed by Start. inner may have ops under way.
func Wrap(inner rail.Rail) *Rail {
	r := &Rail{inner: inner, caps: *inner.Caps()}
	r.caps.Ready = nil
	return r
}

// Hold makes the rail stand still until every hold is released. Like a stalled link it still
// takes frames and ops. A device goes on serving the peer's ops, so hold its peer too.
func (r *Rail) Hold() (release func()) {
	r.steer(func() {
		if r.holds == 0 {
			r.heard, r.midway = r.inner.Heard()
		}
		r.holds++
	})
	return sync.OnceFunc(func() {
		r.steer(func() { r.holds-- })
		r.steer(func() { // now that the inner rail has resumed
			if r.progress(); r.holds == 0 && r.lost != nil {
				r.owner.Lose(r.lost)
			}
		})
	})
}

// Cut loses the rail. What has arrived is handed out first, unless it is held.
func (r *Rail) Cut() { r.cutWith(errCut) }

func (r *Rail) cutWith(cause error) {
	r.caps.Group.Drain()
	r.steer(func() {
		if r.holds > 0 {
			r.input = fifo.Queue[item]{}
		} else {
			r.takeInput()
		}
		r.cut = true
		r.fail(cause)
		r.owner.Progress()
		r.owner.Lose(cause)
	})
}

// FailNext loses the rail in place of the next op that moves data, or of the next frame that isMessage.
func (r *Rail) FailNext(isMessage func(head uint64) bool) {
	r.steer(func() { r.isMessage = isMessage })
}

// steer calls change with the mutex held, and has the inner rail follow.
func (r *Rail) steer(change func()) {
	r.control.Lock()
	defer r.control.Unlock()
	if r.closed {
		return
	}
	r.caps.Mutex.Lock()
	before := r.still()
	change()
	after := r.still()
	r.caps.Mutex.Unlock()
	if before != after && r.caps.Pause != nil {
		r.caps.Pause(after)
	}
	if r.caps.Buffered {
		r.Flush()
	}
}

func (r *Rail) still() bool { return r.holds > 0 || r.cut }

func (r *Rail) fail(err error) {
	if r.output = (fifo.Queue[item]{}); r.lost == nil {
		r.lost = err
	}
}

// above is what the inner rail takes for its owner.
type above struct{ *Rail }

func (a above) Progress() { a.progress() }

func (above) HasWork() bool { return true }

// Lose waits for the end of a hold, behind the frames that came before it.
func (a above) Lose(err error) {
	if a.fail(err); a.holds == 0 {
		a.owner.Lose(a.lost)
	}
}

func (r *Rail) progress() {
	switch {
	case !r.still():
		r.replay()
	case r.cut || !r.caps.Keeps:
		r.takeInput()
	}
	r.owner.Progress()
}

func (r *Rail) takeInput() {
	for head, body, ok := r.inner.Peek(); ok; head, body, ok = r.inner.Peek() {
		if !r.cut {
			r.input.Push(item{head: head, body: bytes.Clone(body)})
		}
		r.inner.Consume()
	}
}

// replay gives the inner rail as much of the held output as it will take.
func (r *Rail) replay() {
	for r.output.Len() > 0 {
		next, outcome := *r.output.At(0), rail.Full
		if next.op != nil {
			outcome = r.inner.Post(next.op)
		} else if r.inner.Send(next.head, next.body) {
			outcome = rail.Posted
		}
		switch {
		case outcome == rail.Full || r.lost != nil:
			return
		case outcome == rail.Posted:
			r.output.Drop()
		case outcome == rail.Finished:
			r.output.Drop()
			next.op.Done(next.op)
		}
	}
}

// admits reports whether there is room for output, and carries out FailNext on a request.
func (r *Rail) admits(request bool) bool {
	if request && r.isMessage != nil && r.lost == nil {
		r.fail(fmt.Errorf("rdmatest.FailNext failed a request: %w", &rdma.CompletionError{Status: rdma.LocalQPError}))
		r.owner.Lose(r.lost)
	}
	return r.lost == nil && (r.holds > 0 || r.output.Len() == 0)
}

// Send is that of rail.Rail, as are the methods that follow.
func (r *Rail) Send(head uint64, body []byte) bool {
	switch {
	case !r.admits(r.isMessage != nil && r.isMessage(head)):
		return false
	case r.holds == 0:
		return r.inner.Send(head, body)
	}
	r.output.Push(item{head: head, body: bytes.Clone(body)})
	return true
}

// Post never holds an Expose or a Withdraw, which need nothing of the peer.
func (r *Rail) Post(op *rail.Op) rail.Outcome {
	switch {
	case op.Kind == rail.Expose || op.Kind == rail.Withdraw:
		return r.inner.Post(op)
	case !r.admits(op.Kind != rail.Receive && op.At == rail.Cursor{}):
		return rail.Full
	case r.holds == 0:
		return r.inner.Post(op)
	}
	r.output.Push(item{op: op})
	return rail.Posted
}

// Peek shows nothing during a hold.
func (r *Rail) Peek() (head uint64, body []byte, ok bool) {
	switch {
	case r.holds == 0 && r.input.Len() > 0:
		return r.input.At(0).head, r.input.At(0).body, true
	case r.still():
		return 0, nil, false
	}
	return r.inner.Peek()
}

// Consume is done with the frame that Peek returned.
func (r *Rail) Consume() {
	if r.input.Len() > 0 {
		r.input.Drop()
	} else {
		r.inner.Consume()
	}
}

// Heard stands still during a hold.
func (r *Rail) Heard() (n uint64, midway bool) {
	if r.holds > 0 {
		return r.heard, r.midway
	}
	return r.inner.Heard()
}

// Caps are the inner rail's, without Ready.
func (r *Rail) Caps() *rail.Caps { return &r.caps }

// Start puts r between the inner rail and o.
func (r *Rail) Start(o rail.Owner) {
	r.owner = o
	r.inner.Start(above{r})
}

// Abort is the inner rail's, if that has one.
func (r *Rail) Abort(err error) {
	if a, ok := r.inner.(interface{ Abort(error) }); ok {
		a.Abort(err)
	}
}

// Close drops what is held.
func (r *Rail) Close() {
	r.steer(func() {
		if r.closed = true; r.holds == 0 && r.input.Len() > 0 {
			r.owner.Progress()
		}
	})
	r.inner.Close()
}
