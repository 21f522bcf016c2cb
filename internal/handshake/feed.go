package handshake

import "net"

// Feed is a listener that hands on some of another's sockets.
type Feed struct {
	net.Listener // gives the address, and is not closed with it
	Sockets      chan net.Conn
	Closed       chan struct{}
}

// NewFeed returns one that its server closes, once.
func NewFeed(from net.Listener) *Feed { return &Feed{from, make(chan net.Conn), make(chan struct{})} }

// Accept implements net.Listener.
func (f *Feed) Accept() (net.Conn, error) {
	select {
	case sock := <-f.Sockets:
		return sock, nil
	case <-f.Closed:
		return nil, net.ErrClosed
	}
}

// Close implements net.Listener.
func (f *Feed) Close() error {
	close(f.Closed)
	return nil
}

// Unseen reports whether l's sockets are certain to pass through no caller's code.
func Unseen(l net.Listener) bool {
	switch l := l.(type) {
	case *net.TCPListener, *net.UnixListener:
		return true
	case *Feed:
		return Unseen(l.Listener)
	}
	return false
}
