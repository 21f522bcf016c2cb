package main

import (
	"bytes"
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

// fleet is many connections, for which neither application keeps a buffer.
type fleet []*runtime.Conn

const (
	fleetDialers = 4
	fleetBulk    = 256 * kib
	fleetRest    = 4 * time.Second // after which its connections count as idle
)

func echoAll(ctx context.Context, c *runtime.Conn) error {
	for {
		message, err := c.Recv(ctx)
		if err != nil {
			return err
		}
		err = c.Send(ctx, message)
		_ = message.Free()
		if err != nil {
			return err
		}
	}
}

func (w *worker) dialFleet() fleet {
	f := make(fleet, w.Idle)
	dial := func(c **runtime.Conn) { *c = w.dial(w.Server[fleetAddr]) }
	first := min(len(f), 1000) // enough to tell how many descriptors the rest need
	before := openDescriptors()
	f[:first].each(dial)
	if first < len(f) {
		if need, have := before+(openDescriptors()-before)*len(f)/first, descriptorLimit(); need > have {
			check(doesNotFit(fmt.Sprintf("%d connections need ulimit -n of about %d, and it cannot be raised from %d", len(f), need, have)))
		}
		f[first:].each(dial)
	}
	return f
}

func (f fleet) each(do func(**runtime.Conn)) {
	var next atomic.Int64
	check(perf.Share(len(f), fleetDialers, func(int) error { do(&f[next.Add(1)-1]); return nil }))
}

// park leaves a goroutine blocked in Recv on each connection.
func (f fleet) park(ctx context.Context) {
	for _, c := range f {
		go func() { _, _ = c.Recv(ctx) }() // checkAlive reports a failure
	}
}

func (f fleet) checkAlive() {
	for _, c := range f {
		if err := c.Err(); err != nil {
			check(fmt.Errorf("an idle connection ended: %w", err))
		}
	}
}

// burst is messages that are all sent before their echoes are received.
type burst struct{ count, size int }

// bursts are small, middling and bulk messages, enough to go round a connection's buffers.
func bursts(t runtime.Transport) []burst {
	if t == runtime.Verbs { // Soft-RoCE is slow
		return []burst{{8, 16}, {5, 32 * kib}, {1, fleetBulk}}
	}
	return []burst{{160, 16}, {10, 32 * kib}, {1, fleetBulk}}
}

func (b burst) exchange(ctx context.Context, c *runtime.Conn, pattern []byte) {
	for range b.count {
		check(c.SendBytes(ctx, pattern[:b.size]))
	}
	for range b.count {
		message := must(c.Recv(ctx))
		if !bytes.Equal(message.Bytes(), pattern[:b.size]) {
			check(perf.ErrCorrupt)
		}
		_ = message.Free()
	}
}

// connectFleet dials in its run, so that the run's growth in memory is the fleet's.
func connectFleet(w *worker) measurer {
	pattern := make([]byte, fleetBulk)
	perf.Scramble(pattern)
	return func() reply {
		f := w.dialFleet()
		for _, b := range bursts(w.Transport) {
			f.each(func(c **runtime.Conn) { b.exchange(w.ctx, *c, pattern) })
		}
		f.park(w.ctx)
		time.Sleep(fleetRest)
		f.checkAlive()
		return reply{}
	}
}
