// Package stream turns a [runtime.Conn] into a [net.Conn], so that HTTP, gRPC, TLS
// and anything else that runs on a socket runs on Verbena unchanged:
//
//	server.Serve(stream.Share(rt, l))       // at the server
//	c, err := stream.Dial(ctx, rt, address) // at the client
//
// Either end may move first: [Share] also serves plain clients, and [Dial] also reaches
// plain servers. [NewListener] and [New] are for when both ends are Verbena. Its connections have deadlines and a CloseWrite method,
// and their errors are [*net.OpError] values, except for [io.EOF].
//
// A small Write goes out at once, as one message. On tcp, large ones go straight to the socket
// while the peer has room, which is 1 MiB for 32 of a runtime's connections at a time if its
// MaxMemory is at least 256 MiB, and otherwise 128 KiB. Other large ones, and long runs of
// small ones, are gathered into messages of up to 256 KiB, which take at most 1 MiB
// of the runtime's MaxMemory; without that memory the stream is only slower. The
// peer takes in 4 MiB or 1,024 messages before Write blocks, or less if its MaxMemory
// is used up. Bytes are copied on the way: to avoid that, use the
// runtime's Read and Write.
package stream

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/runtime"
)

// preamble opens each direction. Its last byte is the format's version.
const preamble = "VBS\x01"

var errNilConn = errors.New("stream: New needs a connection, not nil")

// New returns a byte stream over c. It owns c's messages from now on, and closing
// it closes c. Leases, reads and writes may still use c.
//
// Close waits for the peer's runtime to have every byte that was written, but only
// while they are moving, however slowly. Otherwise, as with a stopped peer or one
// that has no memory, it returns nil, and delivery goes on behind it:
// [runtime.Runtime.Close] waits for that and reports a failure, so call it before
// the process exits. CloseWrite() error, which it has too, never blocks: the peer reads
// [io.EOF] after those bytes, and may go on writing.
func New(c *runtime.Conn) net.Conn {
	s := &stream{conn: c}
	s.life, s.end = context.WithCancelCause(context.Background())
	s.readDeadline.init(s.life)
	s.writeDeadline.init(s.life)
	if c == nil {
		s.end(errNilConn)
	} else {
		s.info, s.direct = c.Info(), s.impl().Eager()
		s.info.LocalAddr, s.info.RemoteAddr = addrOf(c, s.info.LocalAddr), addrOf(c, s.info.RemoteAddr)
		s.impl().BeforeClose(sync.OnceFunc(s.stop))
	}
	return s
}

type stream struct {
	conn *runtime.Conn
	info runtime.Info

	life context.Context // ends at Close
	end  context.CancelCauseFunc

	readDeadline, writeDeadline deadline

	readMu sync.Mutex
	reader

	writeMu sync.Mutex
	writer

	writeClosed atomic.Bool
	answered    atomic.Bool // a Read has returned since the last Write
}

func (s *stream) impl() *conn.Conn { return (*conn.Conn)(s.conn) }

func (s *stream) LocalAddr() net.Addr  { return s.info.LocalAddr }
func (s *stream) RemoteAddr() net.Addr { return s.info.RemoteAddr }

func (s *stream) SetDeadline(t time.Time) error {
	s.readDeadline.set(t)
	return s.SetWriteDeadline(t)
}

func (s *stream) SetReadDeadline(t time.Time) error {
	s.readDeadline.set(t)
	return s.opError("set", context.Cause(s.life))
}

func (s *stream) SetWriteDeadline(t time.Time) error {
	s.writeDeadline.set(t)
	return s.opError("set", context.Cause(s.life))
}

func (s *stream) Close() error {
	if s.conn == nil {
		return nil
	}
	return s.opError("close", s.impl().CloseWhileMoving(true))
}

// stop runs before the connection closes, whoever closes it.
func (s *stream) stop() {
	s.end(net.ErrClosed)
	s.readDeadline.set(time.Time{})
	s.writeDeadline.set(time.Time{})
	s.stopReading()
	s.stopWriting()
}

// opError wraps err as package net does. A context's error stands for what ended it.
func (s *stream) opError(op string, err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.Canceled) {
		if err = context.Cause(s.life); err == nil {
			err = os.ErrDeadlineExceeded
		}
	}
	return &net.OpError{Op: op, Net: "verbena", Source: s.info.LocalAddr, Addr: s.info.RemoteAddr, Err: err}
}
