package verbs

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/engine"
)

// linger is how long Close waits for the peer's device to acknowledge the last frames.
const linger = 50 * time.Millisecond

var errPeerClosed = errors.New("it closed its queue pairs")

// closing is the end of a rail. Frames have no completions of their own, so a
// goodbye follows the last one. It also spares the peer a wait for its own.
type closing struct {
	once  sync.Once
	setup sync.Mutex // held while the handshake works on the queue pairs
	done  chan struct{}
	cm    cm

	begun, byPeer, said bool
	parted              engine.Signal
}

func (r *end) advanceClose() {
	c := &r.closing
	if c.byPeer {
		r.lose(errPeerClosed)
	} else if !c.said && r.outbox.filled == 0 && r.hasRoom(0) {
		c.said = true
		r.postSlot(goodbye, slotHead)
	}
	if (r.err != nil || c.said && r.main.Idle()) && !c.parted.Fired() {
		r.member.Fire(&c.parted)
	}
}

// Abort is called with the mutex, and has Close say no goodbye.
func (r *end) Abort(err error) { r.stop(err) }

func (r *end) Close() { r.closing.once.Do(r.tearDown) }

// tearDown destroys the queue pairs, and only then lets go of any memory.
func (r *end) tearDown() {
	r.part()
	r.closing.setup.Lock()
	defer r.closing.setup.Unlock()
	for i := range r.pairs {
		_ = r.pairs[i].qp.Fail()
	}
	if r.member != nil {
		r.member.Drain() // what arrived in time
	}
	r.mu.Lock()
	r.progress(true)
	r.owner, r.deaf, r.inbox = nil, true, inbox{}
	if r.timer != nil {
		r.timer.Stop()
	}
	r.mu.Unlock()

	keys := r.keys.close()
	for _, k := range keys {
		if k.window != nil { // one that is bound keeps its queue pair from being destroyed
			k.Release()
		}
	}
	r.closing.cm.disconnect()
	for i := range r.pairs {
		r.destroy(r.pairs[i].qp)
	}
	r.closing.cm.close()
	r.keys.helpers.Wait()
	if r.member != nil {
		r.member.Leave()
	}
	for _, k := range keys {
		k.Release()
	}
	r.local.Close()
	_, _, _, _ = r.slots.Close(), r.proof.Close(), r.sink.Close(), r.pd.Close()
	r.cellsHold.End()
	r.slotsHold.End()
	r.admission.End()
	r.at.device.cards.forget(r)
	close(r.closing.done)
}

// part sends what is queued, and then stops the rail.
func (r *end) part() {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.owner != nil && r.err == nil {
		r.closing.begun = true
		r.progress(true)
		r.mu.Unlock()
		ctx, cancel := context.WithTimeout(context.Background(), linger)
		_ = r.member.Wait(ctx, &r.closing.parted)
		cancel()
		r.mu.Lock()
	}
	r.stop(errClosed)
}

// destroy asks until the device agrees or is gone, since until then it may use
// the memory that a queue pair or a key reaches.
func (r *end) destroy(object io.Closer) {
	const firstPause, longestPause = 10 * time.Millisecond, time.Second
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		err := object.Close()
		if err == nil {
			return
		}
		if pause == firstPause {
			r.at.device.cards.cfg.Log.Error("a connection or lease cannot end until its device lets go; reset the device if this lasts", zap.Error(err))
		}
		time.Sleep(pause)
	}
}
