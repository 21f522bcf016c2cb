//go:build lab

package runtime_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

func TestTransfersBeyondTheLockedMemoryLimit(t *testing.T) {
	if !underLimit(t, "8192") {
		return
	}
	eachPair(t, func(t *testing.T, a, b rdmatest.End) {
		// The two ends share the limit, and the peer's lease takes most of it.
		const size, part = 4<<20 + 1<<19, 1 << 19
		ctx, want := testenv.Context(t), pattern(1, size)
		_, _, remote := share(t, b, a, make([]byte, size), mr.Read|mr.Write)
		local := region(t, a.Runtime, want)
		check(t, a.Conn.Write(ctx, remote, local))
		if n := a.Runtime.Stats().BytesCopied; n != size {
			t.Fatalf("%d bytes were copied", n)
		}
		clear(local.Bytes())
		var batch []runtime.Transfer
		for at := size - part; at >= 0; at -= part {
			batch = append(batch, runtime.Transfer{Local: slice(t, local, at, part), Remote: slice(t, remote, at, part)})
		}
		_, err := a.Conn.ReadBatch(ctx, batch).Wait(ctx)
		check(t, err)
		wantBytes(t, local.Bytes(), want)
	})
}
