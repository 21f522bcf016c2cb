package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/runtime"
)

const wordSize = 8

type future = *pollers.Future

// window keeps a number of async calls outstanding.
type window struct {
	ctx   context.Context
	slots []future
}

func newWindow(e *end) window { return window{e.ctx, make([]future, max(e.Depth, 1))} }

func (w window) run(n int, start func() future) error {
	clear(w.slots)
	for i := range n + len(w.slots) {
		slot := &w.slots[i%len(w.slots)]
		if *slot != nil {
			if _, err := (*slot).Wait(w.ctx); err != nil {
				return err
			}
		}
		if i < n {
			*slot = start()
		}
	}
	return nil
}

func (e *end) lend(n int, access mr.Access) (mr.Token, error) {
	r, err := e.alloc(n)
	if err != nil {
		return nil, err
	}
	lease, err := e.conn.Lend(e.ctx, r, access, 0)
	if err != nil {
		return nil, err
	}
	return lease.Token(), nil
}

// awaitClose waits in Recv, as a server that lends memory would.
func (e *end) awaitClose() error {
	if _, err := e.conn.RecvInto(e.ctx, nil); err != nil {
		return err
	}
	return errors.New("the client sent a message in a one-sided test")
}

// transfers repeats a Read or a Write of the same bytes, as perftest and UCX do.
type transfers struct {
	*end
	remote    mr.RemoteMemoryRegion
	out, back mr.LocalMemoryRegion // what is written, and where it is read back to
	batch     []runtime.Transfer
	window    window
}

func newTransfers(e *end, token mr.Token) (_ Workload, err error) {
	w := &transfers{end: e, window: newWindow(e), batch: make([]runtime.Transfer, e.Batch)}
	if w.remote, err = e.conn.Borrow(token); err != nil {
		return Workload{}, err
	}
	if w.out, err = e.alloc(e.span()); err != nil {
		return Workload{}, err
	}
	if w.back, err = e.alloc(e.span()); err != nil {
		return Workload{}, err
	}
	for i := range w.batch {
		t := &w.batch[len(w.batch)-1-i] // in this order they cannot be merged into fewer requests
		if t.Local, err = w.out.Slice(i*e.Size, e.Size); err != nil {
			return Workload{}, err
		}
		if t.Remote, err = w.remote.Slice(i*e.Size, e.Size); err != nil {
			return Workload{}, err
		}
	}
	Scramble(w.out.Bytes())
	return Workload{w.do, w.check}, w.publish()
}

// publish gives reads something new to fetch.
func (w *transfers) publish() error {
	if w.Op == Write {
		return nil
	}
	return w.conn.Write(w.ctx, w.remote, w.out)
}

func (w *transfers) do(n int) (err error) {
	switch {
	case w.Batch > 0:
		if n%w.Batch != 0 {
			return fmt.Errorf("%d transfers do not make whole batches of %d", n, w.Batch)
		}
		return w.window.run(n/w.Batch, w.start)
	case w.Depth > 1:
		return w.window.run(n, w.start)
	}
	for ; n > 0 && err == nil; n-- {
		if w.Op == Write {
			err = w.conn.Write(w.ctx, w.remote, w.out)
		} else {
			err = w.conn.Read(w.ctx, w.remote, w.back)
		}
	}
	return err
}

func (w *transfers) start() future {
	switch {
	case w.Batch > 0:
		return w.conn.WriteBatch(w.ctx, w.batch)
	case w.Op == Write:
		return w.conn.WriteAsync(w.ctx, w.remote, w.out)
	}
	return w.conn.ReadAsync(w.ctx, w.remote, w.back)
}

func (w *transfers) check() error {
	if w.Op == Write {
		if err := w.conn.Read(w.ctx, w.remote, w.back); err != nil {
			return err
		}
	}
	if err := CheckEcho(w.out.Bytes(), w.back.Bytes()); err != nil {
		return err
	}
	return w.publish()
}

// newAdder adds 1 to a word, from Depth goroutines.
func newAdder(e *end, token mr.Token) (Workload, error) {
	word, err := e.conn.Borrow(token)
	var added uint64
	add := func(int) error {
		_, err := e.conn.FetchAdd(e.ctx, word, 1)
		return err
	}
	do := func(n int) error {
		added += uint64(n)
		return Share(n, e.Depth, add)
	}
	check := func() error {
		sum, err := e.conn.FetchAdd(e.ctx, word, 0)
		if err == nil && sum != added {
			return fmt.Errorf("%d additions of 1 made %d", added, sum)
		}
		return err
	}
	return Workload{do, check}, err
}

// Share has a number of callers, each on its own goroutine, make n calls between
// them. Each makes at least one, if there are enough.
func Share(n, callers int, call func(caller int) error) (err error) {
	if callers > 1 {
		return shareAmong(n, min(callers, n), call)
	}
	for ; n > 0 && err == nil; n-- {
		err = call(0)
	}
	return err
}

func shareAmong(n, callers int, call func(caller int) error) error {
	var (
		left    atomic.Int64
		running sync.WaitGroup
	)
	left.Store(int64(n - callers))
	failures := make([]error, callers)
	for caller := range callers {
		running.Go(func() {
			err := call(caller)
			for err == nil && left.Add(-1) >= 0 {
				err = call(caller)
			}
			failures[caller] = err
		})
	}
	running.Wait()
	return cmp.Or(failures...)
}
