//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import "github.com/verbena-rdma/verbena/internal/driver"

// These mirror infiniband/verbs.h. A field has its C name in camel case, or in a
// tag, by which a test compares it with the header. Unused fields are blank, and
// a struct that only C allocates ends at the last field that is used.

const (
	transportIB    = 0
	transportIWARP = 1
	portNeedsGRH   = 1
	forkUnneeded   = 2
	atomicNone     = 0
	windowType2    = 2
	capWindow2A    = 1 << 23
	capWindow2B    = 1 << 24
	srqAttrLimit   = 1 << 1
	mtu256         = 1

	qpTypeRC     = 2
	qpTypeUC     = 3
	qpTypeUD     = 4
	qpTypeDriver = 0xff
)

type cDevice struct {
	_             [2]uintptr
	_             int32
	transportType int32
	name          [64]byte
	devName       [64]byte
	devPath       [256]byte
	ibdevPath     [256]byte
}

type cContext struct {
	device         *cDevice
	ops            cContextOps
	_              int32
	asyncFd        int32
	numCompVectors int32
}

// cContextOps holds the verbs that the header defines inline.
type cContextOps struct {
	_           [7]uintptr
	allocMw     uintptr
	_           uintptr
	deallocMw   uintptr
	_           uintptr
	pollCq      uintptr
	reqNotifyCq uintptr
	_           [7]uintptr
	postSrqRecv uintptr
	_           [4]uintptr
	postSend    uintptr
	postRecv    uintptr
	_           [5]uintptr
}

type cDeviceAttr struct {
	fwVer           [64]byte
	_               [2]uint64
	maxMrSize       uint64
	_               uint64
	vendorID        uint32
	vendorPartID    uint32
	_               uint32
	maxQp           int32
	maxQpWr         int32
	deviceCapFlags  uint32
	maxSge          int32
	maxSgeRd        int32
	maxCq           int32
	maxCqe          int32
	maxMr           int32
	maxPd           int32
	maxQpRdAtom     int32
	_               [2]int32
	maxQpInitRdAtom int32
	_               int32
	atomicCap       int32
	_               [11]int32
	maxSrq          int32
	maxSrqWr        int32
	maxSrqSge       int32
	_               [3]uint8
	physPortCnt     uint8
}

type cPortAttr struct {
	state     int32
	maxMtu    int32
	activeMtu int32
	gidTblLen int32
	_         uint32
	maxMsgSz  uint32
	_         [2]uint32
	_         uint16
	lid       uint16
	_         [10]uint8
	linkLayer uint8
	flags     uint8
	_         [2]uint8
}

type cGIDEntry struct {
	_           [0]uint64
	gid         driver.GID
	gidIndex    uint32
	portNum     uint32
	gidType     uint32
	ndevIfindex uint32
}

type cAsyncEvent struct {
	element   uintptr
	eventType int32
}

type cChannel struct {
	_  uintptr
	fd int32
}

type cCQ struct {
	_   [3]uintptr
	_   uint32
	cqe int32
}

type cWC struct {
	wrID      uint64
	status    int32
	opcode    int32
	vendorErr uint32
	byteLen   uint32
	immData   uint32
	qpNum     uint32
	srcQp     uint32
	wcFlags   uint32
	_         uint16
	slid      uint16
	sl        uint8
}

type cMR struct {
	_    [4]uintptr
	_    uint32
	lkey uint32
	rkey uint32
}

type cMW struct {
	_    [2]uintptr
	rkey uint32
}

type cAHAttr struct {
	_            [0]uint64
	dgid         driver.GID `c:"grh.dgid"`
	flowLabel    uint32     `c:"grh.flow_label"`
	sgidIndex    uint8      `c:"grh.sgid_index"`
	hopLimit     uint8      `c:"grh.hop_limit"`
	trafficClass uint8      `c:"grh.traffic_class"`
	_            uint8
	dlid         uint16
	sl           uint8
	_            [2]uint8
	isGlobal     uint8
	portNum      uint8
}

type cSRQAttr struct {
	maxWr    uint32
	maxSge   uint32
	srqLimit uint32
}

type cSRQInitAttr struct {
	_    uintptr
	attr cSRQAttr
}

type cQPCap struct {
	maxSendWr     uint32
	maxRecvWr     uint32
	maxSendSge    uint32
	maxRecvSge    uint32
	maxInlineData uint32
}

// cQPInitAttr is ibv_qp_init_attr_ex, which begins as ibv_qp_init_attr does.
type cQPInitAttr struct {
	_            uintptr
	sendCq       uintptr
	recvCq       uintptr
	srq          uintptr
	capacity     cQPCap `c:"cap"`
	qpType       int32
	_            int32
	compMask     uint32
	pd           uintptr
	_            [7]uintptr
	sendOpsFlags uint64
}

type cQP struct {
	_     [6]uintptr
	_     uint32
	qpNum uint32
	state int32
	_     int32
	_     [mutexSize + 48]byte
	_     uint32
}

type cQPAttr struct {
	qpState         int32
	_               int32
	pathMtu         int32
	_               int32
	qkey            uint32
	rqPsn           uint32
	sqPsn           uint32
	destQpNum       uint32
	qpAccessFlags   uint32
	_               cQPCap
	ahAttr          cAHAttr
	_               cAHAttr
	pkeyIndex       uint16
	_               [4]uint8
	maxRdAtomic     uint8
	maxDestRdAtomic uint8
	minRnrTimer     uint8
	portNum         uint8
	timeout         uint8
	retryCnt        uint8
	rnrRetry        uint8
	_               [2]uint8
	_               uint32
}

type cSendWR struct {
	wrID      uint64
	next      uintptr
	sgList    uintptr
	numSge    int32
	opcode    int32
	sendFlags uint32
	immData   uint32    // or the key to invalidate
	wr        cAtomicWR // the largest of a union
	_         uint32
	bindMw    cBindWR
}

type cAtomicWR struct {
	remoteAddr uint64
	compareAdd uint64
	swap       uint64
	rkey       uint32
}

type cRDMAWR struct {
	remoteAddr uint64
	rkey       uint32
}

type cUDWR struct {
	ah         uintptr
	remoteQpn  uint32
	remoteQkey uint32
}

type cBindWR struct {
	mw     uintptr
	rkey   uint32
	mr     uintptr `c:"bind_info.mr"`
	addr   uint64  `c:"bind_info.addr"`
	length uint64  `c:"bind_info.length"`
	access uint32  `c:"bind_info.mw_access_flags"`
}

type cRecvWR struct {
	wrID   uint64
	next   uintptr
	sgList uintptr
	numSge int32
}
