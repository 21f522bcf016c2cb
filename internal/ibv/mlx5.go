//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"fmt"
	"math/bits"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// This file is what only mlx5 needs, chiefly the DC transport. It is tested against the
// headers and through libmlx5 on the simulated card, and has not been run on a card.

const (
	initAttrPD      = 1 << 0
	initAttrSendOps = 1 << 6
	dvAttrFlags     = 1 << 0
	dvNoScatter     = 1 << 3
	dvAttrDC        = 1 << 1
	dcTypeTarget    = 1
	dcTypeInitiator = 2

	sendOpsPlain  = 1<<driver.OpWrite | 1<<driver.OpWriteImm | 1<<driver.OpSend | 1<<driver.OpSendImm | 1<<driver.OpRead
	sendOpsAtomic = 1<<driver.OpCompareAndSwap | 1<<driver.OpFetchAdd
)

type cDVInitAttr struct {
	compMask    uint64
	createFlags uint32
	_           uint32
	dcType      int32  `c:"dc_init_attr.dc_type"`
	dcKey       uint64 `c:"dc_init_attr.dct_access_key"`
	_           uint64
}

type cQPEx struct {
	_                   cQP
	_                   uint64
	wrID                uint64
	wrFlags             uint32
	wrAtomicCmpSwp      uintptr
	wrAtomicFetchAdd    uintptr
	_                   [2]uintptr
	wrRdmaRead          uintptr
	wrRdmaWrite         uintptr
	wrRdmaWriteImm      uintptr
	wrSend              uintptr
	wrSendImm           uintptr
	_                   [5]uintptr
	wrSetInlineDataList uintptr
	_                   uintptr
	wrSetSgeList        uintptr
	wrStart             uintptr
	wrComplete          uintptr
}

type cDVQPEx struct {
	_           uint64
	wrSetDcAddr uintptr
}

type cDataBuf struct {
	addr   uint64
	length uint64
}

var mlx5 struct {
	isSupported, createQP, qpExFromQPEx uintptr
	since42                             uintptr // never called: 0 in an older release
}

var libmlx5 = library{
	soname: "libmlx5.so.1", variable: "VERBENA_LIBMLX5", packages: "rdma-core (on Debian and Ubuntu: ibverbs-providers)",
	required: []symbol{
		{"mlx5dv_is_supported", &mlx5.isSupported},
		{"mlx5dv_create_qp", &mlx5.createQP},
		{"mlx5dv_qp_ex_from_ibv_qp_ex", &mlx5.qpExFromQPEx},
	},
	optional: []symbol{{"mlx5dv_create_steering_anchor", &mlx5.since42}},
}

var loadMLX5 = untilSuccess(libmlx5.load)

// detectMLX5 fails only in a shortage.
func (d *device) detectMLX5() error {
	if d.limits.vendorID != driver.VendorMellanox || verbs.qpToQPEx == 0 {
		return nil
	}
	if err := loadMLX5(); err != nil {
		return explainShortage(err)
	}
	d.isMLX5 = uint8(call(mlx5.isSupported, addressOf(d.c.device))) != 0
	return nil
}

// mayOverrun reports whether mlx5's provider could copy a small message beyond a
// receive. It copies one that the card has put in the completion, and takes whatever
// follows the receive's last SGE for more SGEs, unless the queue has room for only one.
func mayOverrun(attr *cQPInitAttr, recvCQ *cq) bool {
	return (attr.srq != 0 || attr.capacity.maxRecvSge > 1) && !recvCQ.padded.Load()
}

// TrustPadding implements driver.PaddingTruster.
func (c *cq) TrustPadding() { c.padded.Store(true) }

// createMLX5 makes a queue pair that verbs cannot describe: an unscattered one, or one of DC.
func (p *pd) createMLX5(attr *cQPInitAttr, cfg driver.QPConfig) (uintptr, error) {
	attr.compMask, attr.pd = initAttrPD, p.addr
	var dv cDVInitAttr
	if cfg.Unscattered {
		dv.compMask, dv.createFlags = dvAttrFlags, dvNoScatter
	}
	if cfg.Type == driver.DCTarget {
		dv.compMask, dv.dcType, dv.dcKey = dv.compMask|dvAttrDC, dcTypeTarget, cfg.DCKey
	}
	if cfg.Type == driver.DCInitiator {
		dv.compMask, dv.dcType = dv.compMask|dvAttrDC, dcTypeInitiator
		attr.compMask, attr.sendOpsFlags = initAttrPD|initAttrSendOps, sendOpsPlain
		if p.dev.limits.atomicCap != atomicNone {
			attr.sendOpsFlags |= sendOpsAtomic
		}
	}
	return create(mlx5.createQP, p.dev.addr, uintptr(unsafe.Pointer(attr)), uintptr(unsafe.Pointer(&dv)))
}

// dcInitiator posts through the ibv_wr_* calls, the only ones that take a DC address.
type dcInitiator struct {
	ex     *cQPEx
	dv     *cDVQPEx
	inline array[cDataBuf]
	slots  slots
	cq     *cq
}

func (q *qp) openInitiator(sendCQ *cq) error {
	ex := call(verbs.qpToQPEx, q.addr)
	if ex == 0 {
		return fmt.Errorf("the provider gave a DC initiator no extended interface: %w", errors.ErrUnsupported)
	}
	q.dci = &dcInitiator{ex: at[cQPEx](ex), dv: at[cDVQPEx](call(mlx5.qpExFromQPEx, ex)), cq: sendCQ}
	q.dci.slots.signaled = make([]bool, q.capacity.SendDepth)
	sendCQ.counted.add(q.Number(), &q.dci.slots)
	return nil
}

func (q *qp) postDC(reqs []driver.SendRequest) (int, error) {
	for i := range reqs {
		if reqs[i].Op > driver.OpFetchAdd || reqs[i].To == nil {
			return 0, syscall.EINVAL
		}
	}
	if err := q.dci.inline.reserve(len(q.sends.sges.items)); err != nil {
		return 0, err
	}
	n := q.dci.slots.take(reqs)
	if n > 0 {
		if err := q.postBatch(reqs[:n]); err != nil { // which takes them all back
			q.dci.slots.giveBack(n)
			return 0, err
		}
	}
	if n < len(reqs) {
		return n, syscall.ENOMEM
	}
	return n, nil
}

func (q *qp) postBatch(reqs []driver.SendRequest) error {
	f, ex := &q.sends.frame, q.dci.ex
	f.call(ex.wrStart, addressOf(ex))
	for i := range reqs {
		r := &reqs[i]
		ex.wrID, ex.wrFlags = r.ID, uint32(r.Flags&^driver.Inline)
		q.buildOp(r)
		q.setData(r)
		f.call(q.dci.dv.wrSetDcAddr, addressOf(q.dci.dv), handleOf(r.To), uintptr(r.To.QPN), uintptr(r.To.DCKey))
	}
	return status(f.call(ex.wrComplete, addressOf(ex)))
}

func (q *qp) buildOp(r *driver.SendRequest) {
	f, ex := &q.sends.frame, q.dci.ex
	self, key, addr, imm := addressOf(ex), uintptr(r.RemoteKey), uintptr(r.RemoteAddr), uintptr(bits.ReverseBytes32(r.Imm))
	switch r.Op {
	case driver.OpWrite:
		f.call(ex.wrRdmaWrite, self, key, addr)
	case driver.OpWriteImm:
		f.call(ex.wrRdmaWriteImm, self, key, addr, imm)
	case driver.OpSendImm:
		f.call(ex.wrSendImm, self, imm)
	case driver.OpRead:
		f.call(ex.wrRdmaRead, self, key, addr)
	case driver.OpCompareAndSwap:
		f.call(ex.wrAtomicCmpSwp, self, key, addr, uintptr(r.CompareAdd), uintptr(r.Swap))
	case driver.OpFetchAdd:
		f.call(ex.wrAtomicFetchAdd, self, key, addr, uintptr(r.CompareAdd))
	default:
		f.call(ex.wrSend, self)
	}
}

func (q *qp) setData(r *driver.SendRequest) {
	f, ex := &q.sends.frame, q.dci.ex
	if r.Flags&driver.Inline == 0 {
		copy(q.sends.sges.items, r.SGEs)
		f.call(ex.wrSetSgeList, addressOf(ex), uintptr(len(r.SGEs)), q.sends.sges.address(0))
		return
	}
	for i, sge := range r.SGEs {
		q.dci.inline.items[i] = cDataBuf{addr: sge.Addr, length: uint64(sge.Len)}
	}
	f.call(ex.wrSetInlineDataList, addressOf(ex), uintptr(len(r.SGEs)), q.dci.inline.address(0))
}
