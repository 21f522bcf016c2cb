package conn

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var errPeerClosed = fmt.Errorf("%w: the peer closed it", ErrClosed)

type state uint8

const (
	open    state = iota
	closing       // no new calls; the Close frames are being exchanged
	ending        // nothing is posted; the rail is being closed
	ended
)

// life is a connection's state, and its way to the end.
//
// Each side sends Close after its last request, and CloseAck once it has the
// peer's Close and every message before it. The dialler's CloseAck also waits
// for the listener's. So the listener, on getting one, knows that both arrived,
// and hangs up; the dialler waits for that.
type life struct {
	c       *Conn
	state   state
	stopped chan struct{} // closed when the state leaves open
	done    chan struct{} // closed when it reaches ended
	helpers sync.WaitGroup

	refusal error // what new calls get
	cause   error // what Err returns
	loss    error // set if it did not end in good order

	askedToLeave          bool // by Close
	closeSent, closeAcked bool
	peerClosed, ackSent   bool
	unattended            bool // Close returned before the end, so the runtime reports what is lost
	released              bool

	beforeClose   atomic.Pointer[func()]
	closeReturned atomic.Bool
}

func (l *life) init(c *Conn) { l.c, l.stopped, l.done = c, make(chan struct{}), make(chan struct{}) }

// running reports whether the rail may be used.
func (l *life) running() bool { return l.state < ending }

// Done is closed once the connection has ended and no request or lease is left.
func (c *Conn) Done() <-chan struct{} { return c.life.done }

// Err returns why the connection ended, or nil.
func (c *Conn) Err() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.life.cause
}

// usable returns the error that a new call would get.
func (c *Conn) usable() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.life.refusal
}

// Close waits until the peer has every message that was sent, and ends the connection.
func (c *Conn) Close() error {
	again := c.life.closeReturned.Load()
	c.life.beginClose()
	err := c.life.finishClose()
	if c.life.closeReturned.Store(true); again {
		return nil
	}
	return err
}

// BeforeClose makes every Close, the runtime's too, call f first. It is for a layer
// that has accepted bytes and not yet sent them.
func (c *Conn) BeforeClose(f func()) { c.life.beforeClose.Store(&f) }

func (l *life) beginClose() {
	if f := l.beforeClose.Load(); f != nil {
		(*f)()
	}
	c := l.c
	c.mu.Lock()
	defer c.unlock()
	if l.askedToLeave {
		return
	}
	l.askedToLeave = true
	l.stop(ErrClosed, ErrClosed)
	l.refusal = ErrClosed
	if l.state == closing {
		// What an async call has accepted goes out, or the peer would see a gap.
		c.requests.withdrawAll(ErrClosed, func(r *request) bool { return !r.orphan || r.op.Kind == rail.Read })
	}
	c.in.discard()
	c.allocs.RefuseClaims(ErrClosed)
	c.requests.interrupt()
	c.pump()
}

func (l *life) finishClose() error {
	l.c.group.Attend()
	<-l.done
	l.c.mu.Lock()
	defer l.c.mu.Unlock()
	return l.undelivered()
}

// undelivered is nil unless the connection ended before the peer had every message.
func (l *life) undelivered() error {
	if l.closeAcked || !l.c.line.sent.Unconfirmed() || l.loss == nil {
		return nil
	}
	return fmt.Errorf("the last messages may not have arrived: %w", l.loss)
}

func (l *life) closeArrived() error {
	if l.peerClosed || l.c.in.isInsideMessage() {
		return errors.New("it sent Close twice, or inside a message")
	}
	l.peerClosed = true
	l.stop(errPeerClosed, io.EOF)
	l.c.requests.withdrawAll(errPeerClosed, func(*request) bool { return true })
	return nil
}

func (l *life) ackArrived() error {
	if l.closeAcked = l.closeSent; !l.closeAcked {
		return errors.New("it acknowledged a Close that was not sent")
	}
	return nil
}

// stop refuses new calls, and fails those that wait for their turn.
func (l *life) stop(refusal, cause error) {
	if l.state != open {
		return
	}
	c := l.c
	l.state, l.refusal, l.cause = closing, refusal, cause
	close(l.stopped)
	c.pulse.noteClosing()
	c.out.stop()
	c.transfers.stop()
	c.lender.Stop(refusal)
	c.allocs.Stop(refusal)
}

func (l *life) advanceClose() {
	c := l.c
	if !l.closeSent && c.requests.count() == 0 {
		l.closeSent = true
		c.line.tell(wire.Frame{Kind: wire.Close})
	}
	if !l.ackSent && l.peerClosed && c.in.isWhole() && l.closeSent && (l.closeAcked || !c.terms.Dialer) {
		l.ackSent = true
		c.line.tell(wire.Frame{Kind: wire.CloseAck})
	}
	if l.ackSent && l.closeAcked && !c.terms.Dialer && l.running() { // a frame above may have been one too many
		l.end(nil)
	}
}

func (l *life) lose(reason error) {
	if errors.Is(reason, io.EOF) { // to a caller that would mean an orderly end
		reason = errors.New(reason.Error())
	}
	if l.running() {
		l.end(fmt.Errorf("%w: %w", ErrPeerLost, reason))
	}
}

func (l *life) end(loss error) {
	l.stop(loss, loss)
	l.state, l.loss = ending, loss
	if l.c.timer != nil {
		l.c.timer.Stop()
	}
	go l.teardown()
}

// teardown closes the rail, and only then lets go of any memory.
func (l *life) teardown() {
	c := l.c
	stopWatching(c)
	c.mu.Lock()
	r := c.line.rail
	c.mu.Unlock()
	r.Close()
	if c.terms.Socket != nil {
		handshake.HangUp(c.terms.Socket)
	}
	c.lender.DestroyKeys()
	l.helpers.Wait()

	c.mu.Lock()
	defer c.mu.Unlock()
	inOrder := c.in.end() && l.peerClosed
	if !errors.Is(l.cause, ErrClosed) || !l.askedToLeave {
		if l.cause = l.loss; inOrder {
			l.cause = io.EOF
		}
	}
	c.requests.failAll(cmp.Or(l.loss, l.refusal))
	c.out.end()
	c.allocs.KeepUnreleased()
	c.lender.End()
	c.borrower.End()
	c.line.end()
	l.state = ended
	if inOrder {
		c.log.Info("connection closed", zap.Bool("by_peer", !errors.Is(l.cause, ErrClosed)))
	} else {
		c.counters.PeersLost++
		c.log.Warn("connection lost", zap.Error(l.loss))
	}
	if l.unattended {
		c.env.noteUndelivered(l.undelivered())
	}
	c.pump()
	close(l.done)
}

// releaseIfDrained has the runtime forget a connection that has ended, once nothing
// is left to be received or claimed, or Close has been called.
func (l *life) releaseIfDrained() {
	if l.state != ended || l.released {
		return
	}
	c := l.c
	if l.askedToLeave {
		c.allocs.DropClaims()
	}
	if l.released = c.in.isEmpty() && !c.allocs.HasClaims(); l.released {
		c.env.forget(c)
	}
}
