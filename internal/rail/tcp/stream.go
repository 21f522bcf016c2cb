package tcp

import (
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/rail"
	"github.com/verbena-rdma/verbena/internal/rail/software"
)

const (
	// closeGrace is how long a connection may take to close, after closePatience for its last write.
	closeGrace = 50 * time.Millisecond
	// readGrace is how long the reader may take to hand out what arrived before a write failed.
	readGrace = time.Second
)

// stream is a rail over any connection, with a reader and a writer goroutine.
// They block, so they use buffers and never an op's memory.
type stream struct {
	framer
	conn    net.Conn
	resumed sync.Cond     // or failed
	filled  chan struct{} // wakes the writer
	shut    chan struct{} // the rail has failed
	written chan struct{} // the writer has ended
	workers sync.WaitGroup
	writing bool
}

func newStream(p *Path) (rail.Rail, error) {
	s := &stream{conn: p.sock, filled: make(chan struct{}, 1), shut: make(chan struct{}), written: make(chan struct{})}
	s.init()
	s.resumed.L, p.caps.StandIn = p.caps.Mutex, s.standIn
	if err := s.Open(p.hubs, s, p.caps, 0); err != nil {
		return nil, err
	}
	s.workers.Go(s.read)
	s.workers.Go(s.write)
	return s, nil
}

// Start implements rail.Rail.
func (s *stream) Start(o rail.Owner) {
	s.Link.Start(o)
	s.resumed.Broadcast()
}

func (s *stream) Room(bool) int {
	if !s.hasRoom() {
		return 0
	}
	return fullAt
}

func (s *stream) Put(b *software.Batch) bool {
	s.reserve(len(b.Headers)*headerSize + b.Size)
	bytes, ok := b.Append(s.out.bytes, nil)
	if ok {
		s.out.bytes = bytes
	}
	return ok
}

func (*stream) Mark() uint64      { return 0 }
func (*stream) Holds(uint64) bool { return false }
func (*stream) Poll(uint32) int   { return 0 }
func (*stream) Unwatch()          {}

// Watch is called when a pause has ended.
func (s *stream) Watch() bool {
	s.resumed.Broadcast()
	s.Flush()
	return false
}

// Flush implements rail.Rail.
func (s *stream) Flush() {
	select {
	case s.filled <- struct{}{}:
	default:
	}
}

func (s *stream) write() {
	defer close(s.written)
	for open := true; open; {
		select {
		case <-s.shut:
			open = false
		case <-s.filled:
		}
		s.Mu.Lock()
		for s.writeOnce() {
		}
		s.Mu.Unlock()
	}
}

// writeOnce lets go of the mutex to write what is queued, and reports whether more may be.
func (s *stream) writeOnce() bool {
	if s.writing {
		return false
	}
	if s.refused && s.Err == nil && !s.Paused() {
		s.refused = false
		s.Turn()
	}
	rest := s.out.rest()
	if len(rest) == 0 {
		return false
	}
	s.writing = true
	s.Mu.Unlock()
	_, err := s.conn.Write(rest)
	if err != nil {
		s.writeFailed(err)
	}
	s.Mu.Lock()
	s.writing, s.out.from = err != nil, len(rest)
	s.out.compact()
	return true
}

func (s *stream) standIn() {
	if !s.Mu.TryLock() {
		return
	}
	defer s.Mu.Unlock()
	if s.Err == nil {
		s.workers.Add(1)
		defer s.workers.Done()
		if s.writeOnce() && (s.refused || len(s.out.bytes) > 0) {
			s.Flush()
		}
	}
}

// writeFailed leaves it to the reader to end the rail, if it does so in time.
func (s *stream) writeFailed(err error) {
	for before := ^uint64(0); ; {
		s.Mu.Lock()
		if s.Arrived == before && !s.Paused() {
			s.FailOutput(fmt.Errorf("writing the link: %w", err))
		}
		before = s.Arrived
		s.Mu.Unlock()
		select {
		case <-s.shut:
			return
		case <-time.After(readGrace):
		}
	}
}

func (s *stream) read() {
	s.Mu.Lock()
	defer s.Mu.Unlock()
	for s.awaitResume(); !s.Deaf && !s.Paused(); {
		into := s.space(len(s.Awaited()) > 0)
		s.Mu.Unlock()
		n, err := s.conn.Read(into)
		s.Mu.Lock()
		if s.awaitResume(); s.Paused() {
			return
		}
		s.arrived(n)
		kept := s.parse()
		if s.Turn(); len(s.out.bytes) > 0 {
			s.Flush()
		}
		if err != nil {
			s.readFailed(err)
		}
		if kept { // by an owner that has been told to Lose
			return
		}
	}
}

func (s *stream) awaitResume() {
	for s.Paused() && s.Err == nil {
		s.resumed.Wait()
	}
}

func (s *stream) Shut(why software.Reason) {
	s.sayWhy(why)
	close(s.shut)
	s.resumed.Broadcast()
	s.workers.Go(s.hangUp)
}

// hangUp closes the connection after its last write. TLS says goodbye first, under a long
// deadline of its own, which is cut short if the peer is not reading.
func (s *stream) hangUp() {
	select {
	case <-s.written:
	case <-time.After(closePatience):
	}
	closed := make(chan struct{})
	s.workers.Go(func() {
		_ = s.conn.Close() // its first owner may have
		close(closed)
	})
	for {
		select {
		case <-closed:
			return
		case <-time.After(closeGrace):
			_ = s.conn.SetDeadline(time.Now()) // fails only once it is closed
		}
	}
}

// Close implements rail.Rail.
func (s *stream) Close() {
	s.Leave(-1)
	s.Mu.Lock()
	s.Finish()
	s.Mu.Unlock()
	s.workers.Wait()
}
