package stream_test

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

// mappingOfNothing is of a file that has no bytes.
func mappingOfNothing(t *testing.T, size int) []byte {
	f, err := os.Create(filepath.Join(t.TempDir(), "empty"))
	check(t, err)
	m, err := unix.Mmap(int(f.Fd()), 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	check(t, errors.Join(err, f.Close()))
	t.Cleanup(func() { check(t, unix.Munmap(m)) })
	return m
}

func TestTruncatedFileFailsOnlyItsCall(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		for _, size := range []int{4 << 10, 16 << 10, 64 << 10, 1 << 20} {
			a, b := pair(t, cfg)
			gone, want := mappingOfNothing(t, size), testenv.Pattern(7, 600_000)
			for _, p := range [][]byte{gone, want[:300_000], gone, want[300_000:]} {
				if n, err := a.Write(p); &p[0] != &gone[0] {
					check(t, err)
				} else if wantError(t, err, mr.ErrAccess); n != 0 {
					t.Fatalf("wrote %d bytes of %d that are not there", n, size)
				}
			}
			_, err := io.ReadFull(b, make([]byte, 1)) // the rest of that message is now the stream's
			check(t, errors.Join(err, closeWrite(a)))
			_, err = b.Read(gone)
			wantError(t, err, mr.ErrAccess)
			wantAll(t, b, want[1:])
		}
	})
}
