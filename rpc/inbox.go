package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/runtime"
)

// inbox is the receiving half of a connection. It is for one goroutine at a time.
type inbox struct {
	conn    *runtime.Conn
	packed  []byte  // grows to at most MaxPacked
	large   *buffer // holds a larger message until discard or keep
	rest    []byte  // what is left of the message
	greeted bool
}

// receive waits for the next message, whose frames next then returns.
func (in *inbox) receive(ctx context.Context) error {
	in.discard()
	for into := in.packed; ; {
		n, err := in.conn.RecvInto(ctx, into)
		switch {
		case err == nil:
			in.rest = into[:n]
			return nil
		case !errors.Is(err, io.ErrShortBuffer):
			return err
		case n > rpcwire.MaxPacked:
			in.large = newBuffer(n)
			into = in.large.bytes[:n]
		default:
			in.packed = make([]byte, min(2*n, rpcwire.MaxPacked))
			into = in.packed
		}
	}
}

// discard lets go of the last message.
func (in *inbox) discard() {
	in.large.free()
	in.large, in.rest = nil, nil
}

// next decodes a frame, which is good until the next receive, and reports whether more follow.
func (in *inbox) next(f *rpcwire.Frame) (more bool, err error) {
	if in.rest, err = f.Decode(in.rest); err != nil {
		return false, err
	}
	if in.greeted == (f.Kind == rpcwire.Hello) {
		return false, errors.New("a hello must come first, and only once")
	}
	in.greeted = true
	return len(in.rest) > 0, nil
}

// keep returns a frame's data in memory that lasts until the buffer is freed.
func (in *inbox) keep(data []byte) ([]byte, *buffer) {
	b := in.large // which holds no other frame
	if in.large = nil; b == nil {
		b = newBuffer(len(data))
		data = append(b.bytes, data...)
	}
	return data[:len(data):len(data)], b
}

// frameLimit returns the size of the largest frame that c carries.
func frameLimit(c *runtime.Conn) (int, error) {
	limit := c.Info().MaxMessageSize
	if limit < rpcwire.MinMessage {
		return 0, fmt.Errorf("rpc: %w: calls need a MaxMessageSize of at least %d at both ends, not %d", runtime.ErrMessageTooLarge, rpcwire.MinMessage, limit)
	}
	return min(limit, rpcwire.MaxFrame), nil
}
