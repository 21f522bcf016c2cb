package rdma

import (
	"cmp"
	"errors"
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// QPType is a queue pair's service.
type QPType uint8

// The services.
const (
	RC QPType = iota // reliable, to one peer
	UC               // unreliable, to one peer: sends and writes
	UD               // unreliable, to any peer: sends of at most one MTU
	DC               // reliable, to any [DCT]; it only initiates, and has no receive queue

	dcTarget // the queue pair inside a DCT
)

// QPConfig describes a queue pair. Only a completion queue is required.
type QPConfig struct {
	Type           QPType
	SendCQ, RecvCQ *CQ  // if one is nil, the other serves for both
	SRQ            *SRQ // receives come from here, and RecvDepth and RecvSGE are not used

	SendDepth, RecvDepth int // 0: 64
	SendSGE, RecvSGE     int // 0: 1
	Inline               int // the most bytes that a request should carry inline; see [QP.Capacity]

	Port     int  // 0: the first that is active
	GIDIndex *int // nil: the recommended GID, wherever it is when the peer is named
	MTU      int  // 256, 512, 1024, 2048 or 4096, at most the port's; 0: the port's

	TrafficClass, ServiceLevel uint8  // of the paths that Connect and PathTo make
	QKey                       uint32 // on UD, what a sender must present

	// RecvDMABuf allows receives into a dma-buf. On mlx5 it turns off the shortcut in [QP.PostRecv].
	// With an SRQ, the SRQ's own setting counts instead.
	RecvDMABuf bool
}

// Capacity is the size of a queue pair.
type Capacity struct {
	SendDepth, RecvDepth int
	SendSGE, RecvSGE     int
	Inline               int
}

const (
	defaultQPDepth = 64
	minMTU, maxMTU = 256, 4096
)

// QP is a queue pair.
type QP struct {
	qpHandle
	life     life
	pd       *PD
	drv      driver.QP
	cfg      QPConfig
	capacity Capacity
	number   atomic.Uint32
	windows  anchor      // guarded by pd.bindings
	offSRQ   atomic.Bool // since its last reset, it has raised EventLastRequestReached

	mu     sync.Mutex // taken before the queues' locks
	closed bool
	state  QPState // as last set; the device may since have failed it
	local  localPort
	psn    uint32
	access Access // as given to Init

	send sendQueue
	recv recvQueue
}

type qpHandle = driver.Handle[driver.QP]

// localPort is where a queue pair is reached.
type localPort struct {
	number int
	gid    GIDEntry
	lid    uint16
	mtu    int

	byLID, needsGRH bool
	partitions      partitions
}

// NewQP makes a queue pair, in [StateReset]. Its port must be active.
func (pd *PD) NewQP(cfg QPConfig) (*QP, error) {
	const op = "create QP"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	if cfg.Type > DC {
		return nil, pd.dev.fail(op, invalid("Type %d is not RC, UC, UD or DC", uint8(cfg.Type)))
	}
	return pd.newQP(op, cfg, 0)
}

func (pd *PD) newQP(op string, cfg QPConfig, dcKey uint64) (*QP, error) {
	cfg.SendCQ, cfg.RecvCQ = cmp.Or(cfg.SendCQ, cfg.RecvCQ), cmp.Or(cfg.RecvCQ, cfg.SendCQ)
	if cfg.GIDIndex != nil {
		cfg.GIDIndex = new(*cfg.GIDIndex)
	}
	qp := &QP{pd: pd, cfg: cfg, psn: rand.Uint32N(max24 + 1)}
	qp.life.destroy = func() error { return nil }
	if err := pd.dev.create(op, &qp.life, &pd.life, func() error { return qp.build(dcKey) }); err != nil {
		return nil, err
	}
	qp.life.dependOn(&pd.life)
	return qp, nil
}

func (qp *QP) build(dcKey uint64) (err error) {
	d, cfg := qp.pd.dev, &qp.cfg
	if err := cmp.Or(d.checkQP(cfg), qp.adoptQueues()); err != nil {
		return err
	}
	if qp.local, err = qp.locate(cfg.Port); err != nil {
		return err
	}
	want := driver.QPConfig{
		Type: driver.QPType(cfg.Type), SendCQ: cfg.SendCQ.drv, RecvCQ: cfg.RecvCQ.drv,
		Capacity: driver.Capacity(d.wantedCapacity(cfg)), DCKey: dcKey, Unscattered: cfg.RecvDMABuf,
	}
	if cfg.SRQ != nil {
		want.SRQ, want.Unscattered = cfg.SRQ.drv, cfg.SRQ.recv.takesDMABuf
	}
	if qp.drv, err = qp.pd.drv.NewQP(want); err != nil {
		return explain(explainNoMemory(err), "%v with %+v", cfg.Type, want.Capacity)
	}
	qp.qpHandle, qp.capacity = driver.NewHandle(qp.drv), Capacity(qp.drv.Capacity())
	qp.number.Store(qp.drv.Number())
	qp.send.ops = d.opsOf(cfg.Type)
	qp.recv.post, qp.recv.maxSGE, qp.recv.takesDMABuf = qp.drv.PostRecv, qp.capacity.RecvSGE, cfg.RecvDMABuf
	qp.setState(StateReset)
	d.subjects.Store(qp.drv, qp)
	return nil
}

func (d *Device) checkQP(cfg *QPConfig) error {
	switch {
	case cfg.Type >= DC && !d.attr.DC:
		return unsupported("the device has no DC transport, which needs mlx5 with libmlx5, or soft0")
	case cfg.Type != RC && d.info.IWARP:
		return unsupported("iWARP has only RC queue pairs, not %v", cfg.Type)
	case cfg.SRQ != nil && (cfg.Type == UC || cfg.Type == DC):
		return invalid("a %v queue pair cannot have an SRQ", cfg.Type)
	}
	return cmp.Or(
		inRange("SendDepth", cfg.SendDepth, d.attr.MaxQPDepth),
		inRange("RecvDepth", cfg.RecvDepth, d.attr.MaxQPDepth),
		inRange("SendSGE", cfg.SendSGE, d.attr.MaxSGE),
		inRange("RecvSGE", cfg.RecvSGE, d.attr.MaxSGE),
		inRange("Inline", cfg.Inline, math.MaxInt32),
		inRange("ServiceLevel", int(cfg.ServiceLevel), maxServiceLevel))
}

func (d *Device) wantedCapacity(cfg *QPConfig) Capacity {
	depth := min(defaultQPDepth, d.attr.MaxQPDepth)
	c := Capacity{Inline: cfg.Inline}
	if cfg.Type != dcTarget {
		c.SendDepth, c.SendSGE = cmp.Or(cfg.SendDepth, depth), cmp.Or(cfg.SendSGE, 1)
	}
	if cfg.Type != DC && cfg.SRQ == nil {
		c.RecvDepth, c.RecvSGE = cmp.Or(cfg.RecvDepth, depth), cmp.Or(cfg.RecvSGE, 1)
	}
	return c
}

func (qp *QP) adoptQueues() error {
	cfg := &qp.cfg
	switch d := qp.pd.dev; {
	case cfg.SendCQ == nil:
		return invalid("SendCQ and RecvCQ are both missing")
	case cfg.SendCQ.dev != d || cfg.RecvCQ.dev != d:
		return invalid("SendCQ and RecvCQ must be made by the same Device as the PD")
	case !qp.life.adopt(&cfg.SendCQ.life):
		return explain(ErrClosed, "SendCQ")
	case !qp.life.adopt(&cfg.RecvCQ.life):
		return explain(ErrClosed, "RecvCQ")
	case cfg.SRQ == nil:
		return nil
	case cfg.SRQ.pd.Device() != d:
		return invalid("SRQ must be made on the same Device as the PD")
	case !qp.life.adopt(&cfg.SRQ.life):
		return explain(ErrClosed, "SRQ")
	}
	return nil
}

// locate chooses the queue pair's address and MTU on a port.
func (qp *QP) locate(port int) (localPort, error) {
	d := qp.pd.dev
	port, attr, err := d.activePort(port)
	if err != nil {
		return localPort{}, err
	}
	local := localPort{number: port, lid: attr.LID, mtu: cmp.Or(qp.cfg.MTU, attr.ActiveMTU)}
	if err := checkMTU(local.mtu, attr.ActiveMTU); err != nil {
		return localPort{}, err
	}
	local.byLID = attr.LinkLayer == LinkInfiniBand
	local.needsGRH = local.byLID && attr.NeedsGRH
	if local.partitions.table, err = d.pkeys(port, attr); err != nil {
		return localPort{}, err
	}
	if index := qp.cfg.GIDIndex; index != nil {
		local.gid, err = d.gidAt(port, *index)
	} else {
		local.gid, err = d.bestGID(port, nil)
	}
	return local, err
}

func checkMTU(mtu, active int) error {
	switch {
	case mtu < minMTU || mtu > maxMTU || mtu&(mtu-1) != 0:
		return invalid("MTU is %d, not 256, 512, 1024, 2048 or 4096", mtu)
	case mtu > active:
		return invalid("MTU is %d, more than the port's active MTU of %d", mtu, active)
	}
	return nil
}

func (qp *QP) isZero() bool { return qp == nil || qp.pd == nil }

// Number returns the queue pair's number, which its completions carry.
func (qp *QP) Number() uint32 {
	if qp.isZero() {
		return 0
	}
	return qp.number.Load()
}

// Type returns the queue pair's service.
func (qp *QP) Type() QPType {
	if qp.isZero() {
		return RC
	}
	return qp.cfg.Type
}

// Capacity returns what the device granted: at least what was asked for, except
// for Inline. That may be less, and is 0 unless the provider is known to copy.
func (qp *QP) Capacity() Capacity {
	if qp.isZero() {
		return Capacity{}
	}
	return qp.capacity
}

// Endpoint returns what the peer needs for its Connect.
func (qp *QP) Endpoint() Endpoint {
	if qp.isZero() {
		return Endpoint{}
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	return Endpoint{
		QPN: qp.Number(), PSN: qp.psn, LID: qp.local.lid, GID: qp.local.gid.GID, MTU: qp.local.mtu,
		MaxReadsServed: qp.pd.dev.readsServed(), NeedsGRH: qp.local.needsGRH, PKeys: qp.local.partitions.offered(),
	}
}

func (d *Device) readsServed() int { return min(d.attr.MaxReadsServed, math.MaxUint8) }
func (d *Device) readsIssued() int { return min(d.attr.MaxReadsIssued, math.MaxUint8) }

// Close destroys the queue pair at once, and revokes the windows bound through
// it. The device then no longer touches the memory of its requests. They get no
// completion, and those not yet polled may vanish: to see them all, call Fail first.
func (qp *QP) Close() error {
	if qp.isZero() {
		return nil
	}
	qp.mu.Lock()
	defer qp.mu.Unlock()
	if qp.life.closed() {
		return nil
	}
	qp.closed = true
	qp.setState(qp.state)
	d := qp.pd.dev
	d.subjects.Delete(qp.drv)
	// mlx5 would leave a window bound to the number, which the next queue pair may get.
	if err := qp.pd.bindings.destroy(&qp.windows, qp.drv); err != nil {
		return d.fail("destroy QP", err)
	}
	d.backlog.withdraw(qp.drv)
	return errors.Join(qp.send.handles.releaseAll(), qp.life.close())
}
