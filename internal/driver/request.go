package driver

// SGE names registered bytes. It has the layout of ibv_sge.
type SGE struct {
	Addr uint64
	Len  uint32
	Key  uint32
}

// Opcode is ibv_wr_opcode.
type Opcode uint8

// What a send request does.
const (
	OpWrite Opcode = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareAndSwap
	OpFetchAdd
	OpInvalidate
	OpBind
	OpSendInvalidate
)

// SendFlags is ibv_send_flags.
type SendFlags uint8

// How a send request is carried out.
const (
	Fence SendFlags = 1 << iota
	Signaled
	Solicited
	// Inline copies the bytes during the post. They must still lie in
	// registered memory, which is the only memory a driver can name.
	Inline
)

// SendRequest is ibv_send_wr.
type SendRequest struct {
	ID         uint64
	SGEs       []SGE
	RemoteAddr uint64
	RemoteKey  uint32 // also the key to invalidate, and a bind's new key
	Imm        uint32 // in host order
	Op         Opcode
	Flags      SendFlags
	CompareAdd uint64
	Swap       uint64
	To         *Destination // on UD and DC
	Bind       *Binding     // for OpBind
}

// Destination is where a UD or DC request goes.
type Destination struct {
	AH    AH
	QPN   uint32
	QKey  uint32
	DCKey uint64
}

// Binding is the bytes and rights that an OpBind gives a window.
type Binding struct {
	Window Window
	MR     MR
	Addr   uint64
	Len    uint64
	Access Access
}

// RecvRequest is ibv_recv_wr.
type RecvRequest struct {
	ID   uint64
	SGEs []SGE
}

// Status is ibv_wc_status.
type Status uint8

// The ends that soft0 gives a request. A card has more.
const (
	Success Status = iota
	LocalLengthError
	LocalQPError
	_
	LocalProtectionError
	Flushed
	BindError
	_
	LocalAccessError
	RemoteInvalidRequest
	RemoteAccessError
	RemoteOperationError
	RetriesExceeded
	RNRRetriesExceeded
)

// CompletionOp is ibv_wc_opcode.
type CompletionOp uint8

// What a completed request did.
const (
	DidSend CompletionOp = iota
	DidWrite
	DidRead
	DidCompareAndSwap
	DidFetchAdd
	DidBind
	DidInvalidate
	DidRecv         CompletionOp = 128
	DidRecvWriteImm CompletionOp = 129
)

// CompletionFlags is ibv_wc_flags.
type CompletionFlags uint8

// What came with a received message.
const (
	WithGRH        CompletionFlags = 1 << 0
	WithImm        CompletionFlags = 1 << 1
	WithInvalidate CompletionFlags = 1 << 3
)

// Completion is ibv_wc. After a failure only ID, Status, QPN and VendorError are set.
type Completion struct {
	ID           uint64
	Bytes        uint32
	Imm          uint32 // in host order; or the key that was invalidated
	QPN          uint32
	SourceQPN    uint32
	VendorError  uint32
	SourceLID    uint16
	ServiceLevel uint8
	Status       Status
	Op           CompletionOp
	Flags        CompletionFlags
}
