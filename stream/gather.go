package stream

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/internal/fifo"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/runtime"
)

// A large message costs a round trip before its bytes move. So bulk data is copied
// into pieces of up to maxPiece bytes, and several are kept under way.
const (
	maxPiece  = 256 << 10
	maxPieces = 4
)

// gatherer is the bytes that Write has accepted and the peer does not have yet.
//
// A piece is begun only when the window has room for it, so sending it never
// blocks. A piece fails only with the connection, which the next
// send or Close reports.
type gatherer struct {
	piece     mem.Local // is being filled, unless filled is 0
	filled    int
	underWay  fifo.Queue[*pollers.Future]
	finishing bool // a goroutine is in finish
}

func (g *gatherer) busy() bool { return g.filled > 0 || g.underWay.Len() > 0 }

// gather accepts the start of p, and returns how much that was.
func (s *stream) gather(ctx context.Context, p []byte) (int, error) {
	if s.filled == 0 {
		err := s.settle(ctx, maxPieces-1)
		if err == nil {
			err = s.impl().AwaitRoom(ctx)
		}
		if err != nil {
			return 0, err
		}
		if s.piece, err = s.impl().Env().Heap.AllocInternal(min(maxPiece, s.info.MaxMessageSize)); err != nil {
			return s.sendNow(ctx, p)
		}
	}
	n := min(len(p), s.piece.Len()-s.filled)
	if !guard.Copy(s.piece.Bytes()[s.filled:], p) {
		if s.filled == 0 {
			_ = s.piece.Free()
		}
		return 0, mem.ErrGone
	}
	if s.filled += n; s.filled == s.piece.Len() {
		s.sendPiece()
	}
	return n, nil
}

// sendPiece never blocks.
func (s *stream) sendPiece() {
	if s.filled == 0 {
		return
	}
	part, _ := s.piece.Slice(0, s.filled)
	s.underWay.Push(s.conn.SendAsync(context.Background(), mr.LocalMemoryRegion(part)))
	_ = s.piece.Free() // the request keeps it for as long as it must
	s.filled = 0
}

// settle waits until at most keep pieces are under way, or ctx ends.
func (s *stream) settle(ctx context.Context, keep int) error {
	for s.underWay.Len() > keep {
		if _, err := (*s.underWay.At(0)).Wait(ctx); errors.Is(err, runtime.ErrInFlight) {
			return ctx.Err()
		}
		s.underWay.Pop()
	}
	return nil
}

// sendRestSoon ends a Write that gathered n bytes. Later ones add to the last
// piece for as long as earlier pieces are under way.
func (s *stream) sendRestSoon(n int) {
	if n > maxSmall && s.underWay.Len() == 0 {
		s.sendPiece()
	}
	if s.busy() && !s.finishing {
		s.finishing = true
		go s.finish()
	}
}

func (s *stream) finish() {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	for s.busy() {
		if s.underWay.Len() == 0 {
			s.sendPiece()
		}
		oldest := *s.underWay.At(0)
		s.writeMu.Unlock()
		_, _ = oldest.Wait(context.Background())
		s.writeMu.Lock()
		if s.underWay.Len() > 0 && *s.underWay.At(0) == oldest {
			s.underWay.Pop()
		}
	}
	s.finishing = false
}

// stopWriting hands the last piece to the connection, whose Close delivers it.
func (s *stream) stopWriting() {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	s.sendPiece()
}
