//go:build linux

package rdma_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

func TestRelaxedRegionWorksOnEveryDevice(t *testing.T) {
	a, b := pair(t, rdma.QPConfig{})
	a.mr, b.mr = a.register(a.buf, everyone|rdma.RelaxedOrdering), b.register(b.buf, everyone|rdma.RelaxedOrdering)
	want := fill(a.buf[:4096], 1)
	b.expect(1, nil)
	a.post(b.access(rdma.OpWrite, 100, a.sges(0, len(want))), message(nil))
	b.received(1, 0)
	sameBytes(t, b.buf[100:][:len(want)], want)
}
