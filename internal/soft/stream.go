package soft

import (
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	idleReadSize = 4 << 10
	// writeGrace is how long a connection may take over its last write.
	writeGrace = 250 * time.Millisecond
	// closeGrace is how long it may then take to close.
	closeGrace = 50 * time.Millisecond
	// readGrace is how long the reader may take to deliver what arrived before a write failed.
	readGrace = time.Second
)

var errPeerClosed = fmt.Errorf("the peer closed the link: %w", io.EOF)

func readError(err error) error {
	if errors.Is(err, io.EOF) {
		return errPeerClosed
	}
	return fmt.Errorf("reading the link: %w", err)
}

// stream carries a link over any connection, with a reader and a writer
// goroutine. They block, so they use buffers and never registered memory.
type stream struct {
	link    *Link
	conn    net.Conn
	changed sync.Cond     // the link resumed or broke
	untaken atomic.Bool   // the link's batch waits for someone to write it
	buffer  *buffer       // holds that batch, unless it is tiny
	filled  chan struct{} // wakes the writer
	broken  chan struct{} // closed by shut
	workers sync.WaitGroup

	running, writing bool
	drained          chan struct{} // if not nil, closed when the writer runs dry
}

func newStream(l *Link, c net.Conn) *stream {
	s := &stream{link: l, conn: c, filled: make(chan struct{}, 1), broken: make(chan struct{})}
	s.changed.L = l.mu
	return s
}

func (s *stream) unlock() {
	if s.link.attached {
		s.link.publish()
		s.link.mu.Unlock()
	} else {
		fabric.unlock()
	}
}

func (s *stream) watch() {
	if !s.running {
		s.running = true
		s.workers.Go(s.read)
		s.workers.Go(s.write)
	}
	s.changed.Broadcast()
}

func (*stream) backlog() bool { return false }

func (*stream) settle(*queuePair) {}

func (s *stream) flush() int {
	l := s.link
	for !s.writing && l.hasPackets() {
		s.buffer = l.gatherCopy()
		n := len(l.out.bytes)
		s.writing = n > 0
		l.gathered()
		if s.writing {
			s.untaken.Store(true)
			select {
			case s.filled <- struct{}{}:
			default:
			}
			return n
		}
		s.dropBatch()
	}
	return 0
}

func (s *stream) dropBatch() {
	if s.buffer != nil {
		buffers.Put(s.buffer)
	}
	s.link.out.bytes, s.buffer, s.writing = nil, nil, false
}

func (s *stream) write() {
	for {
		select {
		case <-s.broken:
			return
		case <-s.filled:
			s.writeBatch()
		}
	}
}

func (s *stream) writeBatch() {
	l := s.link
	if !s.untaken.Swap(false) {
		return
	}
	if _, err := s.conn.Write(l.out.bytes); err != nil {
		s.writeFailed(err)
		return
	}
	l.mu.Lock()
	s.dropBatch()
	s.flush()
	if !s.writing && s.drained != nil {
		close(s.drained)
		s.drained = nil
	}
	s.unlock()
}

// StandInForWriter writes one batch that the link's goroutine, if it has one, has
// yet to pick up. It may block as that goroutine would.
func (l *Link) StandInForWriter() {
	s, ok := l.carrier.(*stream)
	if !ok || !s.untaken.Load() || !l.mu.TryLock() {
		return
	}
	works := l.err == nil
	if works {
		s.workers.Add(1)
		defer s.workers.Done()
	}
	if l.mu.Unlock(); works {
		s.writeBatch()
	}
}

// writeFailed leaves it to the reader to break the link, if it does so in time.
func (s *stream) writeFailed(err error) {
	tick := time.NewTicker(readGrace)
	defer tick.Stop()
	for {
		before := s.link.Received()
		select {
		case <-s.broken:
			return
		case <-tick.C:
		}
		s.link.mu.Lock()
		if s.link.holds == 0 && s.link.Received() == before {
			s.link.fail(fmt.Errorf("writing the link: %w", err))
		}
		s.unlock()
	}
}

func (s *stream) read() {
	small := make([]byte, idleReadSize)
	for ok := true; ok; {
		if s.link.rx.left < idleReadSize {
			ok = s.readInto(small)
			continue
		}
		// The large buffer is held only while a payload is on its way.
		large := takeFrom[buffer](&buffers)
		ok = s.readInto(large[:])
		buffers.Put(large)
	}
}

// readInto acts on one read, and reports whether the link still works.
func (s *stream) readInto(buf []byte) bool {
	l := s.link
	n, err := s.conn.Read(buf)
	l.mu.Lock()
	defer s.unlock()
	for l.holds > 0 && l.err == nil {
		s.changed.Wait()
	}
	l.received.Add(uint64(n))
	l.parse(buf[:n])
	if err != nil {
		l.fail(readError(err))
	}
	s.flush()
	return l.err == nil
}

// drain gives the writer a moment to pass on what the link has taken.
func (s *stream) drain() {
	s.link.mu.Lock()
	writing, drained := s.writing, make(chan struct{})
	s.drained = drained
	s.link.mu.Unlock()
	if writing {
		select {
		case <-drained:
		case <-s.broken:
		case <-time.After(writeGrace):
		}
	}
}

func (s *stream) shut() {
	close(s.broken)
	s.changed.Broadcast()
	s.workers.Go(s.hangUp)
}

// hangUp closes the connection. TLS says goodbye first, under a long deadline
// of its own, which is cut short if the peer is not reading.
func (s *stream) hangUp() {
	closed := make(chan struct{})
	s.workers.Go(func() {
		_ = s.conn.Close() // its owner may have closed it already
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

func (s *stream) close() error {
	s.workers.Wait()
	return nil
}
