package runtime_test

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestReadOnlyMappingIsASourceOnly(t *testing.T) {
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		const size = 64 << 10
		ctx := testenv.Context(t)
		mapped, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
		check(t, err)
		copy(mapped, pattern(1, size))
		check(t, unix.Mprotect(mapped, unix.PROT_READ))
		src, err := a.Runtime.Register(mapped)
		check(t, err)

		lease, err := a.Conn.Lend(ctx, src, mr.Read, 0)
		check(t, err)
		lent, err := b.Conn.Borrow(lease.Token())
		check(t, err)
		dst := region(t, b.Runtime, make([]byte, size))
		check(t, b.Conn.Read(ctx, lent, dst))
		wantBytes(t, dst.Bytes(), mapped)
		check(t, a.Conn.Send(ctx, src))
		wantMessage(t, b.Conn, mapped)

		_, err = a.Conn.Lend(ctx, src, mr.Write, 0)
		wantError(t, err, mr.ErrAccess)
		_, _, remote := share(t, b, a, make([]byte, size), mr.Read)
		wantError(t, a.Conn.Read(ctx, remote, src), mr.ErrAccess)

		check(t, src.Free())
		check(t, src.Settle(ctx))
		check(t, unix.Munmap(mapped))
		wantUsable(t, a, b)
	})
}
