//go:build !linux

package soft

import (
	"errors"
	"fmt"
	"net"
)

var errNotLinux = fmt.Errorf("%s needs Linux: %w", Name, errors.ErrUnsupported)

type signal int

func newSignal() (signal, error) { return 0, errNotLinux }
func (signal) raise()            {}
func (signal) clear()            {}
func (signal) Close() error      { return errNotLinux }

func sameUser(*net.UnixConn) bool { return false }
