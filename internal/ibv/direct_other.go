//go:build linux && !noverbs && (arm64 || (amd64 && purego))

package ibv

const canCallDirectly = false

// callOnStack is never reached, as no device maps any stacks.
func callOnStack(fn, a0, a1, a2, _ uintptr) uintptr { return call(fn, a0, a1, a2) }
