package verbs

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"syscall"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/workq"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	// A window has 256 keys, and is retired before an old one could work again.
	maxBinds        = 250
	maxSpareWindows = 64
	maxWindowSize   = math.MaxInt32

	// registered marks the address of a lease that is no window, on a rail whose main pair is for windows.
	registered = 1 << 63
	// listed marks the address of a list.
	listed = 1 << 60
)

// keys is what this end has opened to the peer. It has its own lock, since Prepare and Release run without the rail's.
type keys struct {
	mu      sync.Mutex
	closed  bool
	live    map[*key]struct{}
	spare   []*window
	helpers sync.WaitGroup // destroy keys, which is too slow for a goroutine that is polling
}

type window struct {
	*rdma.Window
	binds int
}

// key is an Expose's Aid: a window over a parent in the shared domain, a registration in the private one, or a list.
type key struct {
	end         *end
	window      *window
	parent, own *rdma.MR // a list's own is for the word of its last atomic

	readOnly []*rdma.MR // of a list's pieces that can be pinned in no other way
	asks     int        // of the peer's, which are not answered
	// byProcessor makes a list of any lease with atomics, since two cards are not atomic against each other.
	byProcessor bool
}

func (r *end) makeKey(op *rail.Op) (err error) {
	k := &key{end: r, byProcessor: op.Access&mem.Atomic != 0 && r.at.device.cards.several()}
	if len(op.Segments) > 1 || k.byProcessor {
		err = r.pinList(op, k)
	} else {
		err = r.open(op, k)
	}
	if err == nil && !r.keys.add(k) {
		err = errClosed
	}
	if err != nil {
		k.Release()
		return explainLend(err)
	}
	op.Aid = k
	return nil
}

// open finds a window or makes a registration for an Expose of one segment.
func (r *end) open(op *rail.Op, k *key) (err error) {
	d, s := r.at.device, &op.Segments[0]
	s.Addr = workq.Address(s.Bytes)
	// No window can bind to memory that the device may not write, nor to a dma-buf.
	if r.main.Tag&registered != 0 && d.hasWindows(op.Access&mem.Atomic != 0) && len(s.Bytes) <= maxWindowSize && !s.Hold.ReadOnly() && !s.Hold.IsDMABuf() {
		// Without a parent, a registration may still do: one that only reads pins more kinds of memory.
		if k.parent, err = s.Hold.MR(d.domain); err == nil {
			k.window = r.keys.takeWindow(d)
		}
	}
	if k.window != nil {
		k.window.binds++
		s.Key = k.window.NextKey()
		return nil
	}
	k.own, err = r.private.RegisterLease(s.Bytes, workq.Rights(op.Access))
	s.Addr, s.Key = s.Addr|r.main.Tag&registered, k.own.RemoteKey()
	return err
}

// explainLend names the cause, if a lease failed because the kernel will not pin such memory.
func explainLend(err error) error {
	if !errors.Is(err, syscall.EFAULT) || errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	return fmt.Errorf("%w: the kernel will not open this memory to a device, as it will not a shared mapping of a file for writing; "+
		"lend it with mr.Read alone, keep the file on tmpfs, or have the peer lend its memory and Read from that: %w", mem.ErrAccess, err)
}

// takeWindow returns nil if the device has run out of windows.
func (ks *keys) takeWindow(d *device) *window {
	ks.mu.Lock()
	if n := len(ks.spare); n > 0 {
		w := ks.spare[n-1]
		ks.spare = ks.spare[:n-1]
		ks.mu.Unlock()
		return w
	}
	ks.mu.Unlock()
	w, err := d.pd.NewWindow()
	if err != nil {
		return nil
	}
	return &window{Window: w}
}

func (ks *keys) add(k *key) bool {
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if ks.live == nil {
		ks.live = map[*key]struct{}{}
	}
	ks.live[k] = struct{}{}
	return !ks.closed
}

// Release destroys the key, and may be called again.
func (k *key) Release() {
	if k.window != nil {
		_ = k.window.Close()
	} else {
		k.end.destroy(k.own)
	}
	for _, m := range k.readOnly {
		k.end.destroy(m)
	}
	ks := &k.end.keys
	ks.mu.Lock()
	defer ks.mu.Unlock()
	delete(ks.live, k)
}

func (r *end) postKey(op *rail.Op) rail.Outcome {
	k, _ := op.Aid.(*key)
	s := &op.Segments[0]
	if s.Addr&listed != 0 && op.Kind == rail.Expose {
		r.exposeList(op)
	} else if s.Addr&listed != 0 {
		delete(r.lists.exposed, s.Key)
	}
	switch {
	case k.asks > 0:
		r.breach("it was still using a list that it had given back")
		return rail.Full
	case k.window == nil && op.Kind == rail.Expose:
		return rail.Finished
	case k.window == nil && k.own == nil && k.readOnly == nil:
		k.Release()
		return rail.Finished
	case k.window == nil:
		r.keys.helpers.Go(func() { r.deregister(op, k) })
		return rail.Posted
	case r.main.Used >= r.main.Depth-leftByBinds:
		return rail.Full
	}
	w := [1]rdma.SendRequest{{ID: r.main.NextID(), Op: rdma.OpInvalidate, Flags: rdma.Signaled, RemoteKey: s.Key}}
	if op.Kind == rail.Expose {
		w[0].Op, w[0].Bind = rdma.OpBind, &rdma.Binding{
			Window: k.window.Window, MR: k.parent, Addr: s.Addr, Len: uint64(len(s.Bytes)), Access: workq.Rights(op.Access) &^ rdma.LocalWrite,
		}
	}
	// This goes through package rdma, which keeps track of where windows are bound.
	if _, err := r.main.qp.PostSend(w[:]); err != nil {
		r.lose(err)
		return rail.Full
	}
	r.main.Book(op)
	return rail.Posted
}

func (r *end) deregister(op *rail.Op, k *key) {
	k.Release()
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.owner != nil {
		op.Aid = nil
		op.Done(op)
		r.progress(true)
	}
}

// invalidated keeps the window of a Withdraw that has completed, unless it is worn.
func (r *end) invalidated(op *rail.Op) {
	k, _ := op.Aid.(*key)
	ks, d := &r.keys, r.at.device
	op.Aid = nil
	ks.mu.Lock()
	defer ks.mu.Unlock()
	if delete(ks.live, k); k.window.binds < maxBinds && len(ks.spare) < maxSpareWindows {
		ks.spare = append(ks.spare, k.window)
		return
	}
	ks.helpers.Go(func() {
		d.closingWindow.Lock()
		defer d.closingWindow.Unlock()
		_ = k.window.Close()
	})
}

// close destroys the spare windows, and returns the keys that are left.
func (ks *keys) close() []*key {
	ks.mu.Lock()
	spare, left := ks.spare, slices.Collect(maps.Keys(ks.live))
	ks.closed, ks.spare = true, nil
	ks.mu.Unlock()
	for _, w := range spare {
		_ = w.Close()
	}
	return left
}
