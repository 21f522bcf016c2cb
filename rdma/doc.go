// Package rdma is RDMA verbs in Go's shape, on the kernel's devices and on
// soft0, a software device that needs no hardware or privilege.
//
// Open a [Device], and make a [PD] and a [CQ] on it and a [QP] in the PD. Swap
// [Endpoint] values with the peer by any means, and call [QP.Connect] on both
// sides. Then register memory with [PD.Register], post requests with
// [QP.PostRecv] and [QP.PostSend], and collect their ends with [CQ.Poll], sleeping
// on a [Channel] in between. iWARP devices, and C programs that use rdma_cm, are
// connected with [ListenCM] and [ResolveCM] instead.
//
// A failed verb is an [*OpError], which keeps the errno; a failed request is a
// [*CompletionError]. What a device lacks matches [errors.ErrUnsupported].
//
// rdma-core is loaded when first needed, without cgo. The environment variables
// VERBENA_LIBIBVERBS, VERBENA_LIBRDMACM and VERBENA_LIBMLX5 name its libraries if
// they are not where the dynamic linker looks.
//
// # Safety
//
// Every method is safe for concurrent use, Close included. Objects may be closed
// in any order, and twice: a parent is released with its last child. Registered
// heap memory is never moved or collected before its region is closed.
//
// The rest is the caller's to uphold, and packages mr, pollers and runtime do so:
//
//   - The bytes that a request names are the device's until its completion has
//     been polled or its queue pair closed, even if their region is closed first.
//     The race detector cannot see a card.
//   - Whoever has a remote key can use all the bytes and rights of its region,
//     through any queue pair of that PD, until the region is closed.
//   - Mapped memory must stay mapped while it is registered.
//   - The processor copies an [Inline] request, and a kernel device does not check
//     its key: take its SGEs from [MR.SGE], and keep the region open during the post.
//   - A CQ needs room for every completion that can be outstanding.
package rdma
