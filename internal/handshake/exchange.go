package handshake

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/internal/dial"
	"github.com/verbena-rdma/verbena/internal/wire"
)

var (
	// ErrNotVerbena is the error about a peer whose first bytes are not Verbena's, or that hangs up without any.
	ErrNotVerbena = errors.New("the peer is not Verbena")
	// ErrWordless is the ErrNotVerbena that proves least: a Verbena server that is stopping may hang up so too.
	ErrWordless = fmt.Errorf("%w: it hung up without a hello", ErrNotVerbena)
	// ErrHungUp is the error about a peer that began as Verbena does.
	ErrHungUp = errors.New("the peer hung up during the handshake")
)

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE)
}

// exchange reads and writes records. It never reads past one, because the
// socket may go on to carry the connection. One goroutine may read while others write.
type exchange struct {
	sock    *meter
	writing sync.Mutex
	failure atomic.Pointer[error]
}

// within runs step, and breaks off its socket calls when ctx ends or the peer is silent or too slow.
func (x *exchange) within(ctx context.Context, silence time.Duration, step func(context.Context) error) error {
	limited, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() { cancel(x.sock.watch(limited, silence)) }()
	stop := context.AfterFunc(limited, x.interrupt)
	err := step(limited)
	switch {
	case stop():
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	}
	return context.Cause(limited)
}

func (x *exchange) interrupt() {
	if x.sock.SetDeadline(time.Unix(1, 0)) != nil {
		_ = x.sock.Close()
	}
}

func (x *exchange) fail(err error) error {
	if hungUp(err) {
		err = fmt.Errorf("%w: is it a Verbena program, with TLS at both ends or neither?", ErrHungUp)
	}
	x.failure.CompareAndSwap(nil, &err)
	return x.err()
}

// err returns the first failure of the socket or of an encoding. Nothing works after it.
func (x *exchange) err() error {
	if err := x.failure.Load(); err != nil {
		return *err
	}
	return nil
}

func (x *exchange) write(b []byte) error {
	x.writing.Lock()
	defer x.writing.Unlock()
	err := x.err()
	if err != nil {
		return err
	}
	if _, err = x.sock.Write(b); err != nil {
		err = x.fail(err)
		x.interrupt() // the reader
	}
	return err
}

func (x *exchange) sendHello(h wire.Hello) error {
	return x.write(append([]byte(wire.Magic), h.Encode()...))
}

// sendOffer leaves a failure to the next read, or to err.
func (x *exchange) sendOffer(o wire.Offer) { _ = x.write(o.Encode()) }

// commit sends the dialler's last word, an empty offer. No context cuts it short, and the listener
// makes no connection without it, so a dial that was cancelled never looks like a lost peer.
func (x *exchange) commit(limit time.Duration) error {
	return x.within(context.Background(), limit, func(context.Context) error { return x.write(wire.Offer{}.Encode()) })
}

func (x *exchange) sendRefusal(why error) { x.sendOffer(refusalOf(why)) }

func (x *exchange) readHello(ctx context.Context) (wire.Hello, error) {
	const cure = "check the address, and use TLS at both ends or neither"
	// A stranger is turned away at its first wrong byte.
	var magic [len(wire.Magic)]byte
	for got := 0; got < len(magic); {
		n, err := x.sock.Read(magic[got:])
		if got += n; string(magic[:got]) != wire.Magic[:got] {
			return wire.Hello{}, x.fail(fmt.Errorf("%w: it began with %q; %s", ErrNotVerbena, magic[:got], cure))
		}
		if got == 0 && hungUp(err) { // as a TLS server does
			return wire.Hello{}, x.fail(fmt.Errorf("%w; %s", ErrWordless, cure))
		}
		if err != nil {
			return wire.Hello{}, x.fail(fmt.Errorf("no Verbena hello came from the peer: %w", err))
		}
	}
	dial.Answered(ctx)
	return read(x, wire.DecodeHello)
}

// readOffer turns the peer's refusal into an error, which leaves x usable.
func (x *exchange) readOffer() (wire.Offer, error) {
	o, err := read(x, wire.DecodeOffer)
	if err == nil {
		err = reasonOf(o)
	}
	return o, err
}

func read[R wire.Hello | wire.Offer](x *exchange, decode func([]byte) (R, error)) (record R, err error) {
	if err := x.err(); err != nil {
		return record, err
	}
	var prefix [2]byte
	if _, err := io.ReadFull(x.sock, prefix[:]); err != nil {
		return record, x.fail(err)
	}
	n, err := wire.RecordLen(prefix)
	if err != nil {
		return record, x.fail(err)
	}
	b := make([]byte, n)
	if _, err := io.ReadFull(x.sock, b); err != nil {
		return record, x.fail(err)
	}
	if record, err = decode(b); err != nil {
		return record, x.fail(err)
	}
	return record, nil
}

// Host returns a digest that is equal for processes that may be able to share
// memory: those of one user, in one network namespace, since one boot.
func Host() []byte {
	boot, _ := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, _ := os.Readlink("/proc/self/ns/net")
	sum := sha256.Sum256(fmt.Appendf(boot, "%s %d", namespace, os.Geteuid()))
	return sum[:16]
}
