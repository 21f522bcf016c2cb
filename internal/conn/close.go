package conn

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// shutdown is the state of a connection's end.
//
// Each side sends Close after its last request, and CloseAck once it has the
// peer's Close and every message before it. The dialler's CloseAck also waits
// for the listener's. So the listener, on getting one, knows that both arrived,
// and hangs up; the dialler waits for that.
type shutdown struct {
	refusal error // what new calls get
	cause   error // what Err returns
	loss    error // set if it did not end in good order

	closeSent, closeAcked bool
	peerClosed, ackSent   bool
	stoppedAt             time.Duration // on the connection's pulse
	unattended            bool          // Close returned before the end, so the runtime reports what is lost

	beforeClose atomic.Pointer[func()]

	deaf     bool // completions are ignored
	released bool

	closeReturned atomic.Bool
}

// Close waits until the peer has every message that was sent, and ends the connection.
func (c *Conn) Close() error {
	again := c.closeReturned.Load()
	c.beginClose()
	err := c.finishClose()
	if c.closeReturned.Store(true); again {
		return nil
	}
	return err
}

// BeforeClose makes every Close, the runtime's too, call f first. It is for a layer
// that has accepted bytes and not yet sent them.
func (c *Conn) BeforeClose(f func()) { c.beforeClose.Store(&f) }

func (c *Conn) beginClose() {
	if f := c.beforeClose.Load(); f != nil {
		(*f)()
	}
	c.mu.Lock()
	defer c.unlock()
	if c.askedToLeave {
		return
	}
	c.askedToLeave = true
	c.stop(ErrClosed, ErrClosed)
	c.refusal = ErrClosed
	for _, r := range slices.Clone(c.live) {
		// What an async call has accepted goes out, or the peer would see a gap.
		if c.state == closing && (!r.orphan || r.op == driver.OpRead) {
			c.withdraw(r, ErrClosed)
		}
	}
	c.callAll(&c.receivers)
	c.deliver()
	c.releaseIfDrained()
	for _, r := range c.live {
		if !r.orphan && !r.signal.Fired() {
			r.interrupted = true
			c.member.Fire(&r.signal)
		}
	}
	if c.started {
		c.pump()
	} else {
		c.end(nil)
	}
}

func (c *Conn) finishClose() error {
	c.member.Attend()
	<-c.done
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.undelivered()
}

// undelivered is nil unless the connection ended before the peer had every message.
func (c *Conn) undelivered() error {
	if c.closeAcked || !c.account.Unconfirmed() || c.loss == nil {
		return nil
	}
	return fmt.Errorf("the last messages may not have arrived: %w", c.loss)
}

func (c *Conn) closeArrived() error {
	if c.peerClosed || c.missing > 0 {
		return errors.New("it sent Close twice, or inside a message")
	}
	c.peerClosed = true
	c.stop(errPeerClosed, io.EOF)
	for _, r := range slices.Clone(c.live) {
		c.withdraw(r, errPeerClosed)
	}
	return nil
}

// stop refuses new calls, and fails those that wait for their turn.
func (c *Conn) stop(refusal, cause error) {
	if c.state != open {
		return
	}
	c.state, c.refusal, c.cause, c.stoppedAt = closing, refusal, cause, c.age
	close(c.stopped)
	c.callAll(&c.awaitingWindow)
	c.callAll(&c.awaitingQueue)
	c.refuseBinding()
	c.refuseAllocCalls()
	c.stopProbing()
}

func (c *Conn) advanceClose() {
	if !c.closeSent && len(c.live) == 0 {
		c.closeSent = true
		c.tell(wire.Frame{Kind: wire.Close})
	}
	complete := c.peerClosed && c.filling.Len() == 0 && c.asksHeld == 0
	if !c.ackSent && complete && c.closeSent && (c.closeAcked || !c.dialer) {
		c.ackSent = true
		c.tell(wire.Frame{Kind: wire.CloseAck})
	}
	if c.ackSent && c.closeAcked && !c.dialer {
		c.end(nil)
	}
}

// Lose ends the connection at once.
func (c *Conn) Lose(reason error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.lose(reason)
}

func (c *Conn) lose(reason error) {
	if c.state < ending {
		c.end(fmt.Errorf("%w: %w", ErrPeerLost, reason))
	}
}

func (c *Conn) end(loss error) {
	if c.state >= ending {
		return
	}
	c.stop(loss, loss)
	c.state, c.loss = ending, loss
	if c.timer != nil {
		c.timer.Stop()
	}
	go c.teardown()
}

// teardown destroys the queue pairs, and only then lets go of any memory.
func (c *Conn) teardown() {
	c.setup.Lock() // a handshake may be using them
	defer c.setup.Unlock()
	stopWatching(c)
	_ = c.main.Fail()
	_ = c.bulk.Fail()
	c.member.Drain() // the messages that arrived in time

	c.mu.Lock()
	c.deaf = true
	windows := c.spareWindows
	for l := range c.holding {
		if l.window != nil {
			windows, l.window = append(windows, l.window), nil
		}
	}
	c.spareWindows = nil
	sock := c.sock
	c.mu.Unlock()

	// A bound window keeps its queue pair from being destroyed.
	for _, w := range windows {
		_ = w.Close()
	}
	c.iwarp.disconnect()
	c.destroy(c.main)
	c.destroy(c.bulk)
	c.iwarp.close()
	if c.link != nil {
		_ = c.link.Close()
	}
	if sock != nil {
		hangUp(sock)
	}
	c.helpers.Wait()
	c.member.Leave()

	c.mu.Lock()
	leases := slices.Collect(maps.Keys(c.holding))
	c.mu.Unlock()
	for _, l := range leases {
		l.destroyKey()
	}
	c.settle(leases)
}

// destroy asks until the device agrees or is gone, since until then it may use
// the memory that a queue pair or a key reaches.
func (c *Conn) destroy(object io.Closer) {
	const firstPause, longestPause = 10 * time.Millisecond, time.Second
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		err := object.Close()
		if err == nil {
			return
		}
		if pause == firstPause {
			c.env.cfg.Log.Error("a connection or lease cannot end until its device lets go; reset the device if this lasts", zap.Error(err))
		}
		time.Sleep(pause)
	}
}

// hangUp does not let TLS wait long to say goodbye to a peer that is not reading.
func hangUp(sock net.Conn) {
	impatience := time.AfterFunc(100*time.Millisecond, func() { _ = sock.SetDeadline(time.Now()) })
	defer impatience.Stop()
	_ = sock.Close()
}

// settle resolves everything that the connection still owes.
func (c *Conn) settle(leases []*Lease) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.endPull(errPullBroken)
	inOrder := !c.dropIncomplete() && c.peerClosed
	if !errors.Is(c.cause, ErrClosed) || !c.askedToLeave {
		if c.cause = c.loss; inOrder {
			c.cause = io.EOF
		}
	}
	for len(c.live) > 0 {
		c.finish(c.live[0], cmp.Or(c.loss, c.refusal))
	}
	c.keepUnreleased()
	for _, l := range leases {
		c.endLease(l)
	}
	c.outbound, c.lender, c.borrower = outbound{}, lender{}, borrower{}
	c.state = ended
	c.logEnd(inOrder)
	if c.unattended {
		c.env.noteUndelivered(c.undelivered())
	}
	c.callAll(&c.receivers)
	c.releaseIfDrained()
	close(c.done)
}

func (c *Conn) logEnd(inOrder bool) {
	switch {
	case !c.started:
	case inOrder:
		c.log.Info("connection closed", zap.Bool("by_peer", !errors.Is(c.cause, ErrClosed)))
	default:
		c.counters.PeersLost++
		c.log.Warn("connection lost", zap.Error(c.loss))
	}
}

// releaseIfDrained frees what a connection that has ended still has, once nothing
// is left to be received or claimed, or Close has been called.
func (c *Conn) releaseIfDrained() {
	if c.state != ended || c.released {
		return
	}
	if c.askedToLeave {
		c.dropUnread()
		c.dropClaims()
	}
	if !c.holdsMessages() && len(c.claimable) == 0 {
		c.released = true
		c.ring.close()
		c.env.forget(c)
	}
}
