//go:build linux

package pollers_test

import (
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestRequestOnATruncatedFileFails(t *testing.T) {
	r := start(t)
	a, b := r.pair(rdma.QPConfig{Inline: 32})
	fd, err := unix.MemfdCreate("mapped", unix.MFD_CLOEXEC)
	r.check(err)
	file := os.NewFile(uintptr(fd), "mapped")
	defer file.Close()
	r.check(file.Truncate(32))
	buf, err := unix.Mmap(fd, 0, 32, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	r.check(err)
	allocator := mr.NewAllocator(mr.AllocatorConfig{})
	src, err := allocator.Register(buf)
	r.check(err)
	write := pollers.Request{Op: rdma.OpWrite, Flags: rdma.Inline, Remote: r.expose(b, r.alloc(32), mr.Write)}
	r.wantBytes(a.Post(r.ctx, write, src), 32)

	r.check(file.Truncate(0))
	r.wantError(a.Post(r.ctx, write, src), mr.ErrAccess)
	r.exchange(a, b)
	r.check(errors.Join(src.Free(), src.Settle(r.ctx), unix.Munmap(buf), allocator.Close()))
}
