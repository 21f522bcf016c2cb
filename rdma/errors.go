package rdma

import (
	"errors"
	"fmt"
	"net"
	"syscall"
)

// ErrClosed is matched by the error of any call on an object that has been closed.
// It matches [net.ErrClosed].
var ErrClosed error = closedError{}

type closedError struct{}

func (closedError) Error() string { return "already closed" }
func (closedError) Unwrap() error { return net.ErrClosed }

// OpError is a failed verb.
type OpError struct {
	Op     string // such as "register memory"
	Device string
	Err    error // is or wraps the errno, ErrClosed or errors.ErrUnsupported
}

func (e *OpError) Error() string {
	if e.Device == "" {
		return fmt.Sprintf("rdma: %s: %v", e.Op, e.Err)
	}
	return fmt.Sprintf("rdma: %s on %s: %v", e.Op, e.Device, e.Err)
}

func (e *OpError) Unwrap() error { return e.Err }

// CompletionError is a request that was posted and then failed.
type CompletionError struct {
	Status           Status
	QPN, VendorError uint32
}

func (e *CompletionError) Error() string {
	text := fmt.Sprintf("rdma: request on QP %d: %v", e.QPN, e.Status)
	if cause, ok := likelyCauses[e.Status]; ok {
		text += " (" + cause + ")"
	}
	if e.VendorError != 0 {
		text += fmt.Sprintf(", vendor error %#x", e.VendorError)
	}
	return text
}

var likelyCauses = map[Status]string{
	LocalLengthError:     "the message is longer than the receive, or than the port allows",
	LocalProtectionError: "an SGE has a wrong key, lies outside its region or lacks LocalWrite",
	Flushed:              "the queue pair is in the error state",
	BindError:            "the window is still bound, or the key to invalidate is not that of a bound window",
	RemoteInvalidRequest: "the peer's receive is too short, or its queue pair does not allow the operation",
	RemoteAccessError:    "the remote key is wrong or revoked, or does not cover those bytes and rights",
	RetriesExceeded:      "the peer is gone, unreachable or not connected to this queue pair",
	RNRRetriesExceeded:   "the peer has posted no receive",
}

// errZero answers a call on an object that no constructor made.
var errZero = fmt.Errorf("the object is nil or a zero value; get one from its constructor: %w", syscall.EINVAL)

// failure makes err, unless it is nil, the failure of a verb that has no device yet.
func failure(op string, err error) error {
	if err == nil {
		return nil
	}
	return &OpError{Op: op, Err: err}
}

func zeroError(op string) error { return &OpError{Op: op, Err: errZero} }

// explain puts a cause in front of an errno.
func explain(errno error, format string, args ...any) error {
	return fmt.Errorf("%s: %w", fmt.Sprintf(format, args...), errno)
}

// explainRemoval names the cause of the EIO that an unplugged device gives to every command.
func (d *Device) explainRemoval(err error) error {
	if !errors.Is(err, syscall.EIO) {
		return err
	}
	if drv, ok := d.drv.(interface{ Removed() bool }); ok && drv.Removed() {
		return explain(err, "the device was unplugged, or its driver unloaded; close what was made on it, and open another")
	}
	return err
}

func invalid(format string, args ...any) error { return explain(syscall.EINVAL, format, args...) }

func unsupported(format string, args ...any) error {
	return explain(errors.ErrUnsupported, format, args...)
}

// inRange checks one numeric field of a config.
func inRange(field string, value, limit int) error {
	if value < 0 || value > limit {
		return invalid("%s is %d, outside 0 to %d", field, value, limit)
	}
	return nil
}
