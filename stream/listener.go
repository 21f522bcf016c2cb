package stream

import (
	"context"
	"errors"
	"net"

	"github.com/verbena-rdma/verbena/runtime"
)

// NewListener returns a listener whose connections are l's, passed through [New].
// Closing it closes l.
func NewListener(l *runtime.Listener) net.Listener { return listener{l} }

type listener struct{ l *runtime.Listener }

func (l listener) Accept() (net.Conn, error) {
	if l.l == nil {
		return nil, errors.New("stream: NewListener needs a listener, not nil")
	}
	c, err := l.l.Accept(context.Background())
	if err != nil {
		return nil, &net.OpError{Op: "accept", Net: "verbena", Addr: l.Addr(), Err: err}
	}
	return New(c), nil
}

func (l listener) Addr() net.Addr {
	if l.l == nil {
		return nil
	}
	return l.l.Addr()
}

func (l listener) Close() error {
	if l.l == nil {
		return nil
	}
	return l.l.Close()
}
