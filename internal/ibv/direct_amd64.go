//go:build linux && !noverbs && !purego

package ibv

const canCallDirectly = true

// callOnStack calls a C function of three integers, with top as its stack pointer.
// Go's signal handlers have stacks of their own, and preempt no code but Go's.
func callOnStack(fn, a0, a1, a2, top uintptr) uintptr
