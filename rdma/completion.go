package rdma

import "github.com/verbena-rdma/verbena/internal/driver"

// Status is how a request ended.
type Status uint8

// The values of ibv_wc_status. Any but Success puts a reliable queue pair in
// the error state, where all its other requests end as Flushed. The gaps are the
// statuses of reliable datagrams, a service that this package does not offer.
const (
	Success Status = iota
	LocalLengthError
	LocalQPError
	_
	LocalProtectionError
	Flushed
	BindError
	BadResponse
	LocalAccessError
	RemoteInvalidRequest
	RemoteAccessError
	RemoteOperationError
	RetriesExceeded
	RNRRetriesExceeded
	_
	_
	RemoteAborted
	_
	_
	FatalError
	ResponseTimeout
	GeneralError
)

// CompletionOp is what a completed request did.
type CompletionOp uint8

// The values of ibv_wc_opcode.
const (
	DidSend CompletionOp = iota
	DidWrite
	DidRead
	DidCompareAndSwap
	DidFetchAdd
	DidBind
	DidInvalidate
	DidRecv         CompletionOp = 128
	DidRecvWriteImm CompletionOp = 129 // a receive was used up by the peer's OpWriteImm
)

// CompletionFlags says what came with a received message.
type CompletionFlags uint8

// The values of ibv_wc_flags.
const (
	WithGRH        CompletionFlags = 1 << 0 // the first GRHSize bytes hold the routing header
	WithImm        CompletionFlags = 1 << 1
	WithInvalidate CompletionFlags = 1 << 3
)

// GRHSize is where the data starts in the buffer of a UD receive.
// [Completion.Bytes] counts these bytes too.
const GRHSize = 40

// Completion reports the end of a request. After a failure only ID, Status, QPN
// and VendorError mean anything.
type Completion struct {
	ID           uint64
	Bytes        uint32 // of a receive, read or atomic
	Imm          uint32 // in host order; or the key that was invalidated
	QPN          uint32
	SourceQPN    uint32 // on UD
	VendorError  uint32
	SourceLID    uint16
	ServiceLevel uint8
	Status       Status
	Op           CompletionOp
	Flags        CompletionFlags
}

func copyCompletion(c *Completion, d *driver.Completion) {
	c.ID, c.Bytes, c.Imm, c.QPN = d.ID, d.Bytes, d.Imm, d.QPN
	c.SourceQPN, c.VendorError, c.SourceLID, c.ServiceLevel = d.SourceQPN, d.VendorError, d.SourceLID, d.ServiceLevel
	c.Status, c.Op, c.Flags = Status(d.Status), CompletionOp(d.Op), CompletionFlags(d.Flags)
}

// Err returns nil if the request succeeded, and otherwise a [*CompletionError].
func (c Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return &CompletionError{Status: c.Status, QPN: c.QPN, VendorError: c.VendorError}
}
