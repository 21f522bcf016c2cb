//go:build race

package driver

import "sync/atomic"

var wire atomic.Uint64

// CrossWire is called before bytes leave and after they arrive. It shows the race
// detector the order that a device, raw system calls and shared memory give.
func CrossWire() { wire.Add(1) }
