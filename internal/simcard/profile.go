package simcard

// Profile is how a provider shows itself to a program. Beneath each run libmlx5 and
// the same card, so a profile has the habits that are listed here and no others.
// Its queues are rounded up as libmlx5's are, and its modalias in sysfs is a ConnectX's.
type Profile struct {
	Name         string // rdma-core's or the kernel's, for the provider
	Prefix       string // of its devices' names
	Driver       string // where the link device/driver leads
	Vendor, Part uint32 // as ibv_query_device gives them
	PCIVendor    uint32 // in device/vendor; 0: Vendor
	Node         NodeType
	Link         LinkLayer
	Gbps         int

	Services Services
	Opcodes  Opcodes // a post of any other gets EINVAL
	Windows  Windows // that the device claims
	// NoAllocMW leaves the provider without the call that makes a window, whatever is claimed.
	NoAllocMW bool
	SRQ       bool

	MaxDepth, MaxCQDepth, MaxSGE, MaxReadSGE, MaxReads int
	MaxMessage                                         uint32

	MaxInline     int // a longer inline post gets EINVAL, unless the flag is ignored
	InlineGrant   InlineGrant
	IgnoresInline bool // the buffer is read later, through its key, as without the flag

	DropsReadSGEs  bool // a read fills one region, however many it has, and says nothing
	ReadQueue      int  // bytes for unanswered reads, of which a read takes 32, or 64 with two or three regions; past it, EINVAL
	PostsOnlyInRTS bool // a send gets EINVAL once the program has moved the queue pair to any other state, and a receive once it has failed it
	NoSolicitedArm bool // arming a CQ for solicited messages gets -EOPNOTSUPP

	RepeatsFirstSGE bool // every SGE of a request or a receive is a copy of its first
	InlinesFirstSGE bool // an inline request carries only its first SGE

	AssumesSGE     Opcodes // these use their first SGE even if they have none
	AssumesRecvSGE bool    // and so do receives
}

// NodeType is the kernel's number, from which libibverbs derives the transport type.
type NodeType int

// The kinds of node.
const (
	ChannelAdapter  NodeType = 1
	RNIC            NodeType = 4 // iWARP, whose queue pairs cannot be connected here
	UnspecifiedNode NodeType = 7
)

// Services is a set of the kinds of queue pair.
type Services uint

// The services, in the order of enum service.
const (
	RC Services = 1 << iota
	UC
	UD
	DC Services = 3 << iota // initiators and targets
)

// Opcodes is a set of the kinds of request, with the bits of enum ibv_wr_opcode.
type Opcodes uint

// The opcodes.
const (
	Write Opcodes = 1 << iota
	WriteImm
	Send
	SendImm
	Read
	CompareAndSwap
	FetchAdd
	Invalidate
	Bind
	SendInvalidate

	plain   = Write | WriteImm | Send | SendImm | Read
	atomics = CompareAndSwap | FetchAdd
)

// Windows is a set of the device's capability flags.
type Windows uint

// The kinds of window.
const (
	Type1  Windows = 1 << 17
	Type2B Windows = 1 << 24
)

// InlineGrant is what a provider makes of the inline size that a new queue pair asks for.
type InlineGrant int

// The ways to grant it.
const (
	GrantAsMLX5    InlineGrant = iota // libmlx5 alone decides this, and everything about a post
	GrantOrRefuse                     // as asked, or EINVAL above MaxInline
	GrantClamped                      // no more than MaxInline
	GrantUnchecked                    // as asked, whatever it can do
)
