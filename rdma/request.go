package rdma

// SGE names registered bytes; [MR.SGE] makes one.
type SGE struct {
	Addr uint64
	Len  uint32
	Key  uint32 // the region's local key
}

// Opcode is what a send request does.
type Opcode uint8

// The values of ibv_wr_opcode. UD carries only OpSend and OpSendImm, UC has no
// reads or atomics, and iWARP has no immediates or atomics.
const (
	OpWrite Opcode = iota
	OpWriteImm
	OpSend
	OpSendImm
	OpRead
	OpCompareAndSwap
	OpFetchAdd
	OpInvalidate     // revokes the window, bound through this queue pair, whose key is RemoteKey
	OpBind           // gives a window the key RemoteKey
	OpSendInvalidate // sends, and revokes the peer's window whose key is RemoteKey
)

// SendFlags say how a send request is carried out.
type SendFlags uint8

// The values of ibv_send_flags.
const (
	// Fence holds the request back until earlier reads and atomics have ended.
	Fence SendFlags = 1 << iota
	// Signaled asks for a completion; a failure always has one. A slot of the send
	// queue is free only once its completion, or a later one, has been polled.
	Signaled
	// Solicited wakes a receiver that used [CQ.ArmSolicited].
	Solicited
	// Inline copies the bytes of a send or write during the post, so that they may
	// be reused at once. They must still lie in a registered region, and be no
	// more than the Inline of [QP.Capacity], which is 0 on some cards.
	Inline
)

// SendRequest is a request for the send queue.
type SendRequest struct {
	ID         uint64 // comes back in the completion
	SGEs       []SGE  // an atomic has one, of 8 bytes, for the previous value
	RemoteAddr uint64
	RemoteKey  uint32 // also the key to invalidate, and a bind's new key
	Imm        uint32 // in host order
	Op         Opcode
	Flags      SendFlags
	CompareAdd uint64 // what an atomic compares with, or adds
	Swap       uint64
	To         *Destination // on UD and DC
	Bind       *Binding     // for OpBind
}

// Destination is where a UD or DC request goes.
type Destination struct {
	AH    *AH
	QPN   uint32 // of a UD queue pair or a DCT
	QKey  uint32 // on UD
	DCKey uint64 // on DC
}

// Binding is the bytes and rights that an OpBind gives a window.
type Binding struct {
	Window *Window
	MR     *MR // registered with WindowBind
	Addr   uint64
	Len    uint64
	Access Access
}

// RecvRequest offers memory for one incoming message.
type RecvRequest struct {
	ID   uint64 // comes back in the completion
	SGEs []SGE
}
