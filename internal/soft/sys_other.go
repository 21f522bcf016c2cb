//go:build !linux

package soft

import (
	"context"
	"errors"
	"fmt"
	"net"
)

var errNotLinux = fmt.Errorf("%s needs Linux: %w", Name, errors.ErrUnsupported)

type signal struct{ fd int }

func newSignal() (signal, error) { return signal{}, errNotLinux }
func (signal) raise()            {}
func (signal) clear()            {}
func (signal) close() error      { return errNotLinux }

type epoll struct{ fd int }

func newEpoll(signal) (*epoll, error)  { return nil, errNotLinux }
func (*epoll) ready() ([]firing, bool) { return nil, false }
func (*epoll) close() error            { return errNotLinux }

func sameUser(*net.UnixConn) (int, error) { return 0, errNotLinux }

func attachSocket(c *net.TCPConn) (*Link, error) { return nil, errors.Join(errNotLinux, c.Close()) }

// Offer is an invitation to share memory, which only Linux can make.
type Offer struct{}

// OfferShared fails with errors.ErrUnsupported.
func OfferShared() (*Offer, error) { return nil, errNotLinux }

// Ticket is empty.
func (*Offer) Ticket() []byte { return nil }

// Accept fails with errors.ErrUnsupported.
func (*Offer) Accept(context.Context) (*Link, error) { return nil, errNotLinux }

// Close does nothing.
func (*Offer) Close() error { return nil }

// JoinShared fails with errors.ErrUnsupported.
func JoinShared(context.Context, []byte) (*Link, error) { return nil, errNotLinux }
