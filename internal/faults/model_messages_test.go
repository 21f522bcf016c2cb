package faults

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	windowMessages = 1024
	windowBytes    = 4 << 20
)

type message struct {
	want   []byte
	issued int
}

func (e *end) windowIsFull() bool {
	total := 0
	for _, m := range e.sent {
		total += len(m.want)
	}
	return len(e.sent) >= windowMessages || total >= windowBytes
}

func (w *world) makeRoom(e *end) {
	for e.windowIsFull() {
		w.must(w.receiveOne(w.patient(), e.peer))
	}
}

func (w *world) send(e *end) {
	w.makeRoom(e)
	n := w.size()
	if w.oneIn(4, "bytes") {
		ctx, hasty := w.anyContext()
		w.sendBytes(ctx, e, n, hasty)
		return
	}
	w.sendFrom(e, w.someBytes(e, n, false))
}

// abandonAndSend gives up on a read, and sends what it is about to fetch.
func (w *world) abandonAndSend(e *end) {
	w.makeRoom(e)
	r := w.readOrWrite(e, false)
	if r == nil || !slices.Contains(w.pending, r) {
		return
	}
	w.abandon(r)
	src := r.local
	src.writes = false
	w.sendFrom(e, src)
}

func (w *world) sendFrom(e *end, src access) {
	r := &request{from: e, local: src}
	w.order(r)
	r.region, r.message = w.regionOf(r.local), &message{want: slices.Clone(r.local.bytes()), issued: r.issued}
	list, async := w.split(r.local), w.oneIn(2, "async")
	ctx, hasty := w.anyContext()
	var err error
	if async {
		r.future = e.conn.SendAsync(ctx, list...)
	} else {
		err = e.conn.Send(ctx, list...)
	}
	if w.began(r, err, hasty) {
		e.sent = append(e.sent, r.message)
	}
	w.reuse(r.local.buffer)
}

func (w *world) sendBytes(ctx context.Context, e *end, n int, hasty bool) {
	r := &request{from: e}
	w.order(r)
	p := slices.Clone(noise(r.issued, n))
	err := e.conn.SendBytes(ctx, p)
	clear(p)
	if w.began(r, err, hasty) {
		e.sent = append(e.sent, &message{want: noise(r.issued, n), issued: r.issued})
	}
}

// fillWindow sends with no Recv until the peer may refuse, and finds that it does.
func (w *world) fillWindow(e *end) {
	if !w.oneIn(4, "fill") {
		return
	}
	n, ctx := pick(w, "size", []int{1 << 20, 3, 30_000}), w.patient()
	for !e.windowIsFull() {
		w.sendBytes(ctx, e, n, false)
	}
	if err := e.conn.SendBytes(w.within(time.Millisecond), nil); !errors.Is(err, context.DeadlineExceeded) || errors.Is(err, runtime.ErrInFlight) {
		w.Fatalf("a Send to a full window gave %v", err)
	}
}

// sendWithoutMemory takes the copying path, for which the sender needs no memory.
func (w *world) sendWithoutMemory(e *end) {
	if !w.oneIn(4, "exhaust") {
		return
	}
	w.makeRoom(e)
	defer w.useUpMemory(e)()
	ctx, hasty := w.anyContext()
	w.sendBytes(ctx, e, noRoomFor, hasty)
}

const noRoomFor = 200_000

func (w *world) useUpMemory(e *end) (free func()) {
	var hogs []mr.LocalMemoryRegion
	for size := 32 << 20; size > noRoomFor/2; {
		if hog, err := e.rt.Alloc(size); err == nil {
			hogs = append(hogs, hog)
		} else {
			w.wantError(err, mr.ErrNoMemory)
			size /= 2
		}
	}
	return func() {
		for _, hog := range hogs {
			w.must(hog.Free())
		}
	}
}

// receiveWithoutMemory pulls a message, and may give that up half way.
func (w *world) receiveWithoutMemory(e *end) {
	if !w.oneIn(4, "exhaust") {
		return
	}
	for len(e.peer.sent) > 0 {
		w.must(w.receiveOne(w.patient(), e))
	}
	src := w.newBuffer(e.peer, noRoomFor)
	r := &request{from: e.peer, local: access{buffer: src, n: noRoomFor}, region: src.region}
	w.order(r)
	defer w.useUpMemory(e)()
	r.message = &message{want: slices.Clone(r.local.bytes()), issued: r.issued}
	r.future = e.peer.conn.SendAsync(w.patient(), r.region)
	w.began(r, nil, false)
	e.peer.sent = append(e.peer.sent, r.message)
	ctx, hasty := w.anyContext()
	if err := w.receiveBy(ctx, e, true); !hasty || !errors.Is(err, context.DeadlineExceeded) {
		w.must(err)
	}
}

func (w *world) receive(e *end) {
	if len(e.peer.sent) == 0 {
		w.wantError(w.receiveOne(w.within(100*time.Microsecond), e), context.DeadlineExceeded)
		return
	}
	for range min(len(e.peer.sent), pick(w, "count", []int{1, 2, 50, windowMessages})) {
		ctx, hasty := w.anyContext()
		if err := w.receiveOne(ctx, e); err != nil {
			if !hasty || !errors.Is(err, context.DeadlineExceeded) {
				w.Fatalf("Recv failed: %v", err)
			}
			return
		}
	}
}

// receiveOne checks the message if it gets one, and returns the call's error.
func (w *world) receiveOne(ctx context.Context, e *end) error {
	return w.receiveBy(ctx, e, w.clock%2 == 0)
}

func (w *world) receiveBy(ctx context.Context, e *end, copying bool) (err error) {
	var got []byte
	if w.clock++; !copying {
		var region mr.LocalMemoryRegion
		region, err = e.conn.Recv(ctx)
		defer region.Free()
		got = region.Bytes()
	} else {
		n := 0
		for err = io.ErrShortBuffer; errors.Is(err, io.ErrShortBuffer); {
			got = make([]byte, n)
			n, err = e.conn.RecvInto(ctx, got)
		}
		got = got[:n]
	}
	if err != nil {
		return err
	}
	if len(e.peer.sent) == 0 {
		w.Fatalf("a message of %d bytes arrived that was not sent", len(got))
	}
	m := e.peer.sent[0]
	e.peer.sent = e.peer.sent[1:]
	w.must(compare(got, m.want))
	for _, r := range w.pending {
		if r.from == e.peer && r.isWrite && r.issued < m.issued {
			r.remote = access{} // its bytes are there
		}
	}
	return nil
}

func (w *world) hold(e *end) {
	if w.release == nil {
		w.release = rdmatest.Hold(w.test, e.conn)
	}
}

// disconnect ends the connection with everything in flight, and dials again.
func (w *world) disconnect(e *end, faults bool) {
	if !w.oneIn(2, "disconnect") {
		return
	}
	ways := []string{"close", "close both"}
	if faults {
		ways = append(ways, "cut", "fail")
	}
	way := pick(w, "way", ways)
	if way == "fail" {
		w.makeRoom(e)
	}
	w.failing = true
	switch way {
	case "close":
		w.patient()
		w.must(e.conn.Close())
	case "close both":
		w.patient()
		other := make(chan error)
		go func() { other <- e.peer.conn.Close() }()
		w.must(errors.Join(e.conn.Close(), <-other))
	case "cut":
		rdmatest.Cut(w.test, e.conn)
	case "fail":
		rdmatest.FailNext(w.test, e.conn)
		w.wantError(e.conn.SendBytes(w.patient(), noise(0, w.size())), runtime.ErrPeerLost)
	}
	for _, e := range w.ends {
		w.waitFor("the connection's Done", e.conn.Done())
	}
	w.awaitAll()
	switch way {
	case "close":
		w.receiveAfterClose(e.peer)
	case "cut", "fail":
		w.receiveAfterLoss(e)
		w.receiveAfterLoss(e.peer)
	}
	for _, e := range w.ends {
		w.forgetConnection(e)
	}
	w.failing = false
	w.connect()
}

func (w *world) receiveAfterClose(e *end) {
	for len(e.peer.sent) > 0 {
		w.must(w.receiveOne(w.patient(), e))
	}
	if err := w.receiveOne(w.patient(), e); err != io.EOF {
		w.Fatalf("got %v after the last message, want io.EOF", err)
	}
}

// receiveAfterLoss accepts any number of the first messages, and no gap.
func (w *world) receiveAfterLoss(e *end) {
	var err error
	for ctx := w.patient(); err == nil; {
		err = w.receiveOne(ctx, e)
	}
	w.wantError(err, runtime.ErrPeerLost)
}

func (w *world) forgetConnection(e *end) {
	_ = e.conn.Close()
	for _, l := range e.loans {
		if l.lease != nil {
			w.waitFor("a lease's Done", l.lease.Done())
		}
	}
	if s := e.rt.Stats(); s.Conns+s.Leases+s.InFlight != 0 {
		w.Fatalf("the connection has ended, but %+v", s)
	}
	e.stale, e.loans, e.sent = append(e.stale, e.loans...), nil, nil
}
