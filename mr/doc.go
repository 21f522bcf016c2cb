// Package mr provides the memory that RDMA requests read and write.
//
// A [LocalMemoryRegion] names bytes in this process. It comes from an
// [Allocator], which either hands out memory of its own, mapped outside the Go
// heap, or adopts the caller's. A [RemoteMemoryRegion] names bytes that a peer
// has lent, and travels between processes as a [Token]. Both are small values
// that are copied and sliced at no cost.
//
// Memory is registered with a device when a request first uses it there, so a
// region works on any connection. Peers can reach only what has been lent.
//
// # Who owns the bytes
//
// A request that has been posted to a device cannot be recalled. It therefore
// holds its bytes until it ends, even if its caller has stopped waiting, and a
// lease does the same. [LocalMemoryRegion.Free] may be called at any time: it
// makes every handle to the allocation stale, and the last holder recycles the
// memory. A stale handle gets [ErrFreed], never another allocation's bytes.
//
// Three things cannot be checked, and are left to the caller:
//
//   - A []byte from [LocalMemoryRegion.Bytes] must not be used after Free. It
//     may then alias another allocation.
//   - After a cancelled request, call [LocalMemoryRegion.Settle] before touching
//     its bytes.
//   - A buffer given to [Allocator.Register] must stay mapped, with the same
//     protection, until its region has been freed and has settled.
//
// # Limits
//
// An allocator maps slabs as it needs them, up to [AllocatorConfig.MaxMemory].
// The first has 64 KiB, and each later one adds up to an eighth, or enough for
// the allocation. Pages that stay free for a second or two are returned to the
// system, but for an eighth of what is in use, and at the limit they make room at
// once. Only those that a kernel device has registered together with bytes that a
// request or lease still holds must wait for its end.
//
// What a kernel device uses it pins, which counts against "ulimit -l". Where that
// is ample, a slab or a registered buffer is pinned whole. Otherwise it is pinned
// in pieces, and those that are idle give way to others. Reaching either limit
// gives [ErrNoMemory], with a message that names the limit.
package mr
