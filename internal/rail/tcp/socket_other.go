//go:build !linux

package tcp

import (
	"net"

	"github.com/verbena-rdma/verbena/internal/rail"
)

// newSocket has no descriptor to poll here.
func newSocket(p *Path, _ net.Conn) (rail.Rail, error) { return newStream(p) }
