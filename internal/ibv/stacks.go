//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// Posting and polling take a provider a few dozen nanoseconds, and purego several
// times that, mostly to tell Go's scheduler of a call that might block. Where
// these two never block, they are called directly, on a stack that is mapped for C.

const (
	stackSize = 256 << 10 // a provider needs a few KiB; untouched pages cost nothing
	guardSize = 64 << 10  // at the bottom of each
	headroom  = 64        // at the top, where a crash report looks for arguments
	maxStacks = 128
)

type stack struct {
	busy atomic.Bool
	top  uintptr
	_    cpu.CacheLinePad
}

// stacks are shared out among a device's queues. The zero value has none.
type stacks struct {
	memory []byte
	all    []stack
	turns  atomic.Uint32
}

func (s *stacks) open() (err error) {
	n := min(4*runtime.NumCPU(), maxStacks)
	s.memory, err = unix.Mmap(-1, 0, n*stackSize, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_STACK)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	s.all = make([]stack, n)
	for i := range s.all {
		usable := s.memory[i*stackSize:][guardSize:stackSize]
		err = errors.Join(err, os.NewSyscallError("mprotect", unix.Mprotect(usable, unix.PROT_READ|unix.PROT_WRITE)))
		s.all[i].top = addressOf(&usable[0]) + uintptr(len(usable)-headroom)
	}
	return err
}

func (s *stacks) close() error {
	if s.memory == nil {
		return nil
	}
	memory := s.memory
	s.memory, s.all = nil, nil
	return os.NewSyscallError("munmap", unix.Munmap(memory))
}

// next returns the stack for a new queue, or nil.
func (s *stacks) next() *stack {
	if len(s.all) == 0 {
		return nil
	}
	return &s.all[s.turns.Add(1)%uint32(len(s.all))]
}

// caller calls a queue's post or poll function, for one goroutine at a time.
type caller struct {
	stack *stack
	frame frame // for purego, if there is no stack or another queue is using it
}

// call takes only integers and addresses of C's memory.
func (c *caller) call(fn, a0, a1, a2 uintptr) uintptr {
	s := c.stack
	if s == nil || !s.busy.CompareAndSwap(false, true) {
		return c.frame.call(fn, a0, a1, a2)
	}
	driver.CrossWire()
	r := callOnStack(fn, a0, a1, a2, s.top)
	driver.CrossWire()
	s.busy.Store(false)
	return r
}
