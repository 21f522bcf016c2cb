package multi

import (
	"bufio"
	"errors"
	"io"
	"math/bits"
	"net"
	"sync"

	"github.com/verbena-rdma/verbena/internal/rail"
)

// On the socket a record follows this byte and its length.
const recordMark = 0xa5

// side is the socket. It carries the records, as every lane does, since it may share a link with one that fails.
type side struct {
	net.Conn
	r *Rail

	untold  uint16 // under the mutex, as is writing
	writing bool
	writeMu sync.Mutex

	in *bufio.Reader // belongs to the reader
}

// Socket returns the socket without the records. They are taken in only while somebody reads it, which must
// follow Start. It is for single bytes that are not recordMark, and is closed after Close.
func (r *Rail) Socket() net.Conn { return &r.side }

func (s *side) Write(p []byte) (int, error) {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	return s.Conn.Write(p)
}

// Read gives one byte at a time, since a record may follow any.
func (s *side) Read(p []byte) (int, error) {
	for {
		next, err := s.in.Peek(1)
		if err != nil {
			return 0, err
		}
		if next[0] != recordMark {
			return s.in.Read(p[:min(len(p), 1)])
		}
		if err := s.takeRecord(); err != nil {
			return 0, err
		}
	}
}

func (s *side) takeRecord() error {
	var head [1 + 2]byte
	if _, err := io.ReadFull(s.in, head[:]); err != nil {
		return err
	}
	size := le.Uint16(head[1:])
	if size > maxRecord {
		return rail.Breach(errors.New("a record about its rails is too long"))
	}
	b := make([]byte, size)
	if _, err := io.ReadFull(s.in, b); err != nil {
		return err
	}
	r := s.r
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.ended {
		r.recordArrived(b)
		r.progress()
	}
	return nil
}

// tell has the records of these pairs written by a goroutine, since that may block until the socket is closed.
func (s *side) tell(pairs uint16) {
	if s.untold |= pairs; !s.writing {
		s.writing = true
		go s.writeRecords()
	}
}

func (s *side) writeRecords() {
	r := s.r
	r.mu.Lock()
	defer r.mu.Unlock()
	for s.untold != 0 && !r.ended {
		b := r.appendRecord([]byte{recordMark, 0, 0}, bits.TrailingZeros16(s.untold))
		le.PutUint16(b[1:], uint16(len(b)-3))
		s.untold &= s.untold - 1
		r.mu.Unlock()
		_, _ = s.Write(b) // a failure is for the reader to report
		r.mu.Lock()
	}
	s.writing = false
}
