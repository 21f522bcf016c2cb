// Package guard touches memory that a caller mapped, and that may have gone
// since: the pages past the end of a truncated file raise SIGBUS.
//
// A fault is caught in the call that caused it, so it unwinds nobody's locks.
package guard

import (
	"errors"
	"runtime/debug"
)

// ErrFault says what a fault means, and what to do about it.
var ErrFault = errors.New("the memory is no longer all there: its file was truncated or cannot be read or written, " +
	"or it was unmapped or protected; keep a mapping and its file whole while Verbena uses them")

// Catch makes a function return its zero results at a fault. It is used as
//
//	defer guard.Catch(debug.SetPanicOnFault(true))
func Catch(previous bool) {
	debug.SetPanicOnFault(previous)
	if p := recover(); p != nil {
		if _, fault := p.(interface{ Addr() uintptr }); !fault {
			panic(p)
		}
	}
}

// Copy is copy. It reports false after a fault, which leaves any part of dst written.
func Copy(dst, src []byte) (ok bool) {
	defer Catch(debug.SetPanicOnFault(true))
	copy(dst, src)
	return true
}

// Clear zeroes b up to its first fault.
func Clear(b []byte) {
	defer Catch(debug.SetPanicOnFault(true))
	clear(b)
}

// Reaches reports whether b's last byte can be read. A truncated file loses that one first.
func Reaches(b []byte) (ok bool) {
	defer Catch(debug.SetPanicOnFault(true))
	if len(b) > 0 {
		load(&b[len(b)-1])
	}
	return true
}

// load may race with a writer, since the value is not used.
//
//go:norace
//go:noinline
func load(p *byte) byte { return *p }
