// Package verbena is an RDMA runtime for Go services. It has no API of its own;
// start with one of these:
//
//   - [runtime]: connections, messages and one-sided transfers, on the memory handles of [mr]
//   - [rpc]: calls, multiplexed on a connection
//   - [stream]: a net.Conn, for gRPC, HTTP and TLS
//   - [github.com/verbena-rdma/verbena/rdmatest]: connected pairs and injected faults, for tests
//   - [rdma] and [pollers]: all of verbs, and futures on bare queue pairs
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
