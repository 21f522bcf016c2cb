package stream

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/mr"
)

type reader struct {
	unread             []byte // the rest of a message, in spill or region
	spill              []byte
	region             mr.LocalMemoryRegion
	parted, partedSize int   // how much has been taken of a message that comes in parts, and its size
	greeted            int   // bytes of the preamble that have arrived
	readErr            error // ends all reading
}

func (s *stream) Read(p []byte) (n int, err error) {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	ctx := s.readDeadline.context()
	if err = ctx.Err(); err == nil && len(p) > 0 {
		n, err = s.read(ctx, p)
		s.answered.Store(true)
	}
	if err == io.EOF {
		return 0, io.EOF
	}
	return n, s.opError("read", err)
}

func (s *stream) read(ctx context.Context, p []byte) (int, error) {
	for s.readErr == nil && s.greeted < len(preamble) {
		if err := s.readPreamble(ctx); err != nil {
			return 0, err
		}
	}
	if s.readErr != nil {
		return 0, s.readErr
	}
	// A message may be withdrawn after it has shown its size, so each try starts afresh.
	for into := p; len(s.unread) == 0; {
		if s.parted < s.partedSize {
			if err := s.holdPart(ctx); err != nil {
				return 0, err
			}
			continue
		}
		n, err := s.conn.RecvInto(ctx, into)
		switch {
		case errors.Is(err, io.ErrShortBuffer):
			into, err = s.makeRoom(ctx, n)
		case err != nil:
		case n == 0:
			s.readErr, err = io.EOF, io.EOF
		case &into[0] == &p[0]:
			return n, nil
		default:
			s.unread = into[:n]
		}
		if err != nil {
			return 0, err
		}
	}
	if !guard.Copy(p, s.unread) {
		return 0, mem.ErrGone
	}
	n := min(len(p), len(s.unread))
	if s.unread = s.unread[n:]; len(s.unread) == 0 {
		s.dropUnread()
	}
	return n, nil
}

// readPreamble takes one message of the preamble, which a tiny MaxMessageSize splits.
func (s *stream) readPreamble(ctx context.Context) error {
	const version = len(preamble) - 1
	var got [len(preamble)]byte
	copy(got[:], preamble)
	n, err := s.conn.RecvInto(ctx, got[s.greeted:])
	switch {
	case err != nil && !errors.Is(err, io.ErrShortBuffer):
		return err
	case err != nil || n == 0 || string(got[:version]) != preamble[:version]:
		s.readErr = errors.New("stream: the peer does not speak this protocol; use package stream at both ends")
	case got[version] != preamble[version]:
		s.readErr = fmt.Errorf("stream: the peer speaks version %d and this side speaks %d; upgrade the older one", got[version], preamble[version])
	}
	s.greeted += n
	return nil
}

// makeRoom returns where to receive a message that is larger than the caller's
// buffer. A large one is in a region already, and taking that saves a copy.
func (s *stream) makeRoom(ctx context.Context, size int) (into []byte, err error) {
	if size > maxPiece {
		s.readErr = fmt.Errorf("stream: the peer sent a message of %d bytes, and the format allows %d", size, maxPiece)
		return nil, s.readErr
	}
	if size <= credit.MaxUnasked {
		return s.spillFor(size), nil
	}
	if s.region, err = s.conn.Recv(ctx); errors.Is(err, mr.ErrNoMemory) {
		s.parted, s.partedSize, err = 0, size, nil
	}
	if s.unread = s.region.Bytes(); len(s.unread) == 0 {
		s.dropUnread()
	}
	return nil, err
}

// holdPart receives some more of a large message for which MaxMemory has no room.
func (s *stream) holdPart(ctx context.Context) error {
	part := s.spillFor(min(s.partedSize-s.parted, credit.MaxUnasked))
	if err := s.impl().RecvPart(ctx, part, s.parted); err != nil {
		return err
	}
	s.unread, s.parted = part, s.parted+len(part)
	return nil
}

func (s *stream) spillFor(size int) []byte {
	if size > len(s.spill) {
		s.spill = make([]byte, min(2*size, credit.MaxUnasked))
	}
	return s.spill[:size]
}

func (s *stream) dropUnread() {
	_ = s.region.Free() // it may be the zero region
	s.unread, s.region = nil, mr.LocalMemoryRegion{}
}

func (s *stream) stopReading() {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	s.dropUnread()
}
