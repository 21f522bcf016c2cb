package stream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	// A Write of up to maxSmall bytes is sent by its caller, with the least delay,
	// unless it follows longRun bytes that were written with no pause and no Read.
	maxSmall = 32 << 10
	longRun  = 64 << 10
	pause    = 50 * time.Microsecond
	// Where even larger messages need no round trip, a Write of minDirect or more is worth sending from where it is.
	minDirect = 16 << 10
)

var errWriteClosed = fmt.Errorf("stream: CloseWrite was called: %w", net.ErrClosed)

type writer struct {
	announced int // bytes of the preamble that were sent
	direct    int // the largest message that needs no round trip
	run       int
	lastWrite time.Duration // the uptime
	gatherer
}

func (s *stream) Write(p []byte) (n int, err error) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	ctx := s.writeDeadline.context()
	switch {
	case ctx.Err() != nil:
		err = ctx.Err()
	case s.writeClosed.Load():
		err = errWriteClosed
	default:
		n, err = s.write(ctx, p)
	}
	return n, s.opError("write", err)
}

func (s *stream) write(ctx context.Context, p []byte) (written int, err error) {
	if s.answered.Swap(false) || engine.Uptime()-s.lastWrite > pause {
		s.run = 0
	}
	send := s.sendNow
	switch {
	case s.direct > maxSmall && len(p) >= minDirect:
		send = s.pour
	case len(p) > maxSmall || s.run >= longRun || s.busy():
		send = s.gather
	}
	for err = s.announce(ctx); err == nil && written < len(p); {
		var n int
		n, err = send(ctx, p[written:])
		written += n
	}
	s.sendRestSoon(written)
	s.run, s.lastWrite = min(s.run+written, longRun), engine.Uptime()
	return written, err
}

func (s *stream) announce(ctx context.Context) (err error) {
	for err == nil && s.announced < len(preamble) {
		var n int
		n, err = s.sendNow(ctx, []byte(preamble[s.announced:]))
		s.announced += n
	}
	return err
}

// sendNow sends the start of p as one message, and returns how much that was.
func (s *stream) sendNow(ctx context.Context, p []byte) (int, error) {
	p = p[:min(len(p), max(s.direct, maxSmall), s.info.MaxMessageSize)]
	err := s.conn.SendBytes(ctx, p)
	if err != nil && !errors.Is(err, runtime.ErrInFlight) {
		return 0, err
	}
	return len(p), err
}

// pour is sendNow for bulk. It gathers only what would wait for a peer that gives little room.
func (s *stream) pour(ctx context.Context, p []byte) (int, error) {
	if s.filled > 0 {
		return s.gather(ctx, p)
	}
	n, wide := s.impl().SendSome(p[:min(len(p), maxPiece)], min(len(p), minDirect))
	switch {
	case n > 0:
		return n, nil
	case wide:
		return s.sendNow(ctx, p)
	}
	return s.gather(ctx, p)
}

// CloseWrite sends an empty message after the last bytes. A full window may keep
// that waiting, so it happens in the background.
func (s *stream) CloseWrite() error {
	if err := context.Cause(s.life); err != nil {
		return s.opError("close", err)
	}
	if err := s.conn.Err(); errors.Is(err, runtime.ErrPeerLost) {
		return s.opError("close", err)
	}
	if !s.writeClosed.Swap(true) {
		go func() {
			s.writeMu.Lock()
			s.sendPiece()
			s.writeMu.Unlock() // no Write sends from here on, and none may wait for this
			// If it fails, the connection is ending, and the peer learns that instead.
			if s.announce(s.life) == nil {
				_, _ = s.sendNow(s.life, nil)
			}
		}()
	}
	return nil
}
