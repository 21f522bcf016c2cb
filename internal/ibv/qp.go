//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"syscall"
	"unsafe"

	"github.com/verbena-rdma/verbena/internal/driver"
)

type qp struct {
	dev      *device
	addr     uintptr
	kind     driver.QPType
	capacity driver.Capacity
	dci      *dcInitiator // nil on other kinds
	sends    chain[cSendWR]
	joined   array[byte] // see joinInline
	recvs    chain[cRecvWR]
}

var qpTypes = [...]int32{
	driver.RC: qpTypeRC, driver.UC: qpTypeUC, driver.UD: qpTypeUD, driver.DCInitiator: qpTypeDriver, driver.DCTarget: qpTypeDriver,
}

func (p *pd) NewQP(cfg driver.QPConfig) (driver.QP, error) {
	want := cfg.Capacity
	attr := &cQPInitAttr{capacity: cQPCap{
		maxSendWr: uint32(want.SendDepth), maxRecvWr: uint32(want.RecvDepth),
		maxSendSge: uint32(want.SendSGE), maxRecvSge: uint32(want.RecvSGE), maxInlineData: uint32(want.Inline),
	}}
	sendCQ, hasSend := cfg.SendCQ.(*cq)
	recvCQ, hasRecv := cfg.RecvCQ.(*cq)
	if !hasSend || !hasRecv {
		return nil, syscall.EINVAL
	}
	attr.sendCq, attr.recvCq = sendCQ.addr, recvCQ.addr
	if shared, ok := cfg.SRQ.(*srq); ok {
		attr.srq = shared.addr
	}
	q := &qp{dev: p.dev, kind: cfg.Type}
	q.sends.stack = p.dev.stacks.next()
	q.recvs.stack = q.sends.stack
	attr.qpType, cfg.Unscattered = qpTypes[cfg.Type], cfg.Unscattered || mayOverrun(attr, recvCQ)
	var err error
	switch dc := attr.qpType == qpTypeDriver; {
	case p.dev.isMLX5 && (dc || cfg.Unscattered):
		q.addr, err = p.createMLX5(attr, cfg)
	case dc:
		err = syscall.EOPNOTSUPP
	default:
		q.addr, err = create(verbs.createQP, p.addr, uintptr(unsafe.Pointer(attr)))
	}
	if err != nil {
		return nil, err
	}
	got, habits := attr.capacity, p.dev.habits
	q.capacity = driver.Capacity{
		SendDepth: int(got.maxSendWr), RecvDepth: int(got.maxRecvWr),
		SendSGE: habits.SGEs(int(got.maxSendSge)), RecvSGE: habits.SGEs(int(got.maxRecvSge)),
		Inline: min(int(got.maxInlineData), habits.MaxInline),
	}
	if cfg.Type == driver.DCInitiator {
		if err := q.openInitiator(sendCQ); err != nil {
			return nil, errors.Join(err, q.Close())
		}
	}
	p.dev.subjects.Store(q.addr, q)
	return q, nil
}

func (q *qp) Number() uint32            { return at[cQP](q.addr).qpNum }
func (q *qp) Capacity() driver.Capacity { return q.capacity }

func (q *qp) Modify(a *driver.QPAttr, mask driver.AttrMask) error {
	err := q.modify(&cQPAttr{
		qpState: int32(a.State), pathMtu: mtuCode(a.MTU), qkey: a.QKey, rqPsn: a.RecvPSN, sqPsn: a.SendPSN,
		destQpNum: a.DestQPN, qpAccessFlags: uint32(a.Access), ahAttr: pathToC(a.Path), pkeyIndex: a.PKeyIndex,
		maxRdAtomic: a.MaxReadsIssued, maxDestRdAtomic: a.MaxReadsServed, minRnrTimer: a.MinRNRTimer,
		portNum: a.Port, timeout: a.Timeout, retryCnt: a.Retries, rnrRetry: a.RNRRetries,
	}, mask)
	if err == nil && q.dci != nil && a.State == driver.StateReset {
		q.dci.slots.reset()
	}
	return err
}

func (q *qp) modify(attr *cQPAttr, mask driver.AttrMask) error {
	err := do(verbs.modifyQP, q.addr, uintptr(unsafe.Pointer(attr)), uintptr(mask))
	q.dev.presence.awaitRemoval(err) // whoever stops a queue pair counts on it having stopped
	return err
}

const (
	// mlx5 refuses to be asked for anything else about a DC target.
	targetAttrs = driver.AttrState | driver.AttrAccess | driver.AttrPort | driver.AttrMinRNRTimer |
		driver.AttrPath | driver.AttrMTU | driver.AttrPKeyIndex
	allAttrs = targetAttrs | driver.AttrQKey | driver.AttrTimeout | driver.AttrRetries | driver.AttrRNRRetries |
		driver.AttrRecvPSN | driver.AttrSendPSN | driver.AttrMaxReadsIssued | driver.AttrMaxReadsServed | driver.AttrDestQPN
)

func (q *qp) Query() (driver.QPAttr, error) {
	mask := allAttrs
	if q.kind == driver.DCTarget {
		mask = targetAttrs
	}
	var a cQPAttr
	var created cQPInitAttr
	if err := do(verbs.queryQP, q.addr, uintptr(unsafe.Pointer(&a)), uintptr(mask), uintptr(unsafe.Pointer(&created))); err != nil {
		return driver.QPAttr{}, err
	}
	return driver.QPAttr{
		State: driver.QPState(a.qpState), MTU: mtuBytes(a.pathMtu), QKey: a.qkey, RecvPSN: a.rqPsn, SendPSN: a.sqPsn,
		DestQPN: a.destQpNum, Access: driver.Access(a.qpAccessFlags), Path: pathFromC(&a.ahAttr), PKeyIndex: a.pkeyIndex,
		MaxReadsIssued: a.maxRdAtomic, MaxReadsServed: a.maxDestRdAtomic, MinRNRTimer: a.minRnrTimer,
		Port: a.portNum, Timeout: a.timeout, Retries: a.retryCnt, RNRRetries: a.rnrRetry,
	}, nil
}

func (q *qp) PostRecv(reqs []driver.RecvRequest) (int, error) {
	n, err := q.dev.postReceives(&q.recvs, q.dev.c.ops.postRecv, q.addr, reqs)
	if err != nil && n < len(reqs) {
		err = q.explainRefusal(err, false)
	}
	return n, err
}

func (q *qp) Close() error {
	q.sends.free()
	q.joined.free()
	q.recvs.free()
	if q.dci != nil {
		q.dci.inline.free()
		q.dci.cq.counted.remove(q.Number())
	}
	return q.dev.destroy(verbs.destroyQP, q.addr)
}

type srq struct {
	dev   *device
	addr  uintptr
	recvs chain[cRecvWR]
}

func (p *pd) NewSRQ(depth, maxSGE int) (driver.SRQ, error) {
	attr := cSRQInitAttr{attr: cSRQAttr{maxWr: uint32(depth), maxSge: uint32(maxSGE)}}
	addr, err := create(verbs.createSRQ, p.addr, uintptr(unsafe.Pointer(&attr)))
	if err != nil {
		return nil, err
	}
	s := &srq{dev: p.dev, addr: addr}
	p.dev.subjects.Store(addr, s)
	return s, nil
}

func (s *srq) PostRecv(reqs []driver.RecvRequest) (int, error) {
	return s.dev.postReceives(&s.recvs, s.dev.c.ops.postSrqRecv, s.addr, reqs)
}

func (s *srq) SetLimit(n int) error {
	return do(verbs.modifySRQ, s.addr, uintptr(unsafe.Pointer(&cSRQAttr{srqLimit: uint32(n)})), srqAttrLimit)
}

func (s *srq) Close() error {
	s.recvs.free()
	return s.dev.destroy(verbs.destroySRQ, s.addr)
}
