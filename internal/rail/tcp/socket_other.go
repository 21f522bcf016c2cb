//go:build !linux

package tcp

import "github.com/verbena-rdma/verbena/internal/rail"

// newSocket has no descriptor to poll here.
func newSocket(p *Path, _ any) (rail.Rail, error) { return newStream(p) }
