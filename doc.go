// Package verbena is an RDMA runtime for Go services. It has no API of its own;
// start with one of these:
//
//   - [github.com/verbena-rdma/verbena/runtime]: connections, messages and one-sided transfers
//   - [github.com/verbena-rdma/verbena/mr]: the memory that they use
//   - [github.com/verbena-rdma/verbena/rpc]: calls, multiplexed on a connection
//   - [github.com/verbena-rdma/verbena/stream]: a net.Conn, for gRPC, HTTP and TLS
//   - [github.com/verbena-rdma/verbena/rdmatest]: connected pairs and injected faults, for tests
//   - [github.com/verbena-rdma/verbena/rdma]: all of verbs
//   - [github.com/verbena-rdma/verbena/pollers]: futures on bare queue pairs
package verbena

// With these, go get of the module's path fetches all that its packages need.
import (
	_ "github.com/verbena-rdma/verbena/mr"      // memory
	_ "github.com/verbena-rdma/verbena/pollers" // futures
	_ "github.com/verbena-rdma/verbena/rdma"    // verbs
	_ "github.com/verbena-rdma/verbena/rpc"     // calls
	_ "github.com/verbena-rdma/verbena/runtime" // connections
	_ "github.com/verbena-rdma/verbena/stream"  // net.Conn
)
