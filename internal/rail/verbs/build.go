package verbs

import (
	"math"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/workq"
	"github.com/verbena-rdma/verbena/rdma"
)

// The queue pairs, which the package's overview describes.
const (
	bulk = iota
	list
	twin
	in
	out
	pairCount
)

// Depths are one less than a power of two, because some devices double their memory to keep a spare entry.
const (
	mainDepth = 127
	// Soft-RoCE maps 512 bytes for each entry, and gains nothing from a deep queue.
	softRoCEDepth = 63
	sideDepth     = 31
	bulkDepth     = 15
	listDepth     = 14 // each way; the probe's receive is one more

	// everyRequest is the most that can be posted, with a probe's receive on each pair.
	everyRequest = mainDepth + sideDepth + bulkDepth + 2*listDepth + 1 + slots + maxParts + pairCount

	// Each kind of work leaves this many of main's entries to the more urgent kinds.
	leftByOps, leftByBinds = 16, 8
	maxChain               = 32

	// A frame waits behind at most maxUnderWay bytes of reads and writes. They are
	// in several pieces, so that the device has the next while one completes.
	maxUnderWay = 1 << 20
	pieceSize   = maxUnderWay / 4
	// A list's bytes are under way for one more round trip.
	maxListUnderWay = 2 * maxUnderWay
)

// A rail has two allocations. One is the slots, and a page for the word that proves the peer's writes.
// The other is the cells, and then these.
const (
	mainWords   = cells * slotSize
	sideWords   = mainWords + (mainDepth+1)*workq.WordSize
	sinkWord    = sideWords + (sideDepth+1)*workq.WordSize // takes the proofs that this end reads, and is never looked at
	spareBounce = sinkWord + workq.WordSize
	cellsSize   = 32 << 10

	proofWord = slots * slotSize
	slotsSize = 64 << 10

	// cardQueueBytes is about what mlx5 locks for the queue pairs and their part of a completion queue.
	cardQueueBytes = 128 << 10
)

// Verbs cannot be asked how much a device takes inline, so these are tried in turn.
var inlineSizes = []int{220, 96, 48, 0}

type memory = workq.Memory

// pair is posted to directly, under the rail's lock and only until it has stopped.
type pair struct {
	workq.Queue
	qp     *rdma.QP // nil for a twin that is absent
	direct driver.QP
}

// resources is what a rail has of its device, apart from queues.
type resources struct {
	admission            mem.Admission
	pd                   *rdma.PD
	private              *mem.Domain
	cellsHold, slotsHold mem.Use
	slots, proof, sink   *rdma.MR
}

// build makes the rail's queues and memory. After a failure, Close frees what was made.
func (r *end) build(withTwin bool) (err error) {
	d := r.at.device
	locked := cellsSize + slotsSize
	if d.attr.VendorID != driver.VendorSoftRoCE && d.attr.VendorID != driver.VendorSoftIWARP {
		locked += cardQueueBytes
	}
	if r.admission, err = d.domain.Admit(locked); err != nil {
		return err
	}
	if r.pd, err = d.NewPD(); err != nil {
		return err
	}
	r.private = mem.NewDomain(r.pd)
	r.local.Domain, r.local.Reserve, r.local.Unkeyed = d.domain, d.cards.shared, listed

	receiver, slotsDomain := &r.pairs[in], r.private
	switch r.main = &r.pairs[out]; {
	case d.info.IWARP:
		r.side, r.local.Landings = &r.pairs[twin], r.private
	case withTwin:
		r.main, r.side = &r.pairs[twin], r.main
		receiver, slotsDomain = r.main, d.domain
	}
	if err := r.openMemory(slotsDomain); err != nil {
		return err
	}
	r.member, err = mem.MakingRoom(func() (*engine.Member, error) { return d.cards.poller.Join(d.Device, r.depthOfCQ(), r) })
	for i := 0; i < pairCount && err == nil; i++ {
		if i != twin || r.side != nil {
			err = r.openPair(i, receiver)
		}
	}
	if err == nil {
		r.inbox.qp, r.caps.Group, r.caps.Atomics = receiver.direct, r.member.Group, d.hasAtomics()
	}
	return err
}

func (r *end) depthOf(p *pair) int {
	switch {
	case p == r.main && r.at.device.attr.VendorID == driver.VendorSoftRoCE:
		return softRoCEDepth
	case p == r.main:
		return mainDepth
	case p == r.side:
		return sideDepth
	case p == &r.pairs[bulk]:
		return bulkDepth
	case p == &r.pairs[list]:
		return listDepth
	}
	return 1
}

func (r *end) depthOfCQ() int {
	depth := slots + maxParts + listDepth + pairCount
	for i := range r.pairs {
		depth += r.depthOf(&r.pairs[i])
	}
	return depth
}

func (r *end) openMemory(slotsDomain *mem.Domain) (err error) {
	d, own := r.at.device, &r.outbox.cells
	if err := workq.Hold(&r.cellsHold, d.cards.shared, cellsSize); err != nil {
		return err
	}
	if err := workq.Hold(&r.slotsHold, d.cards.apart, slotsSize); err != nil {
		return err
	}
	own.Bytes = r.cellsHold.Bytes()
	if own.Key, err = r.cellsHold.Key(d.domain); err != nil {
		return err
	}
	r.local.SetSpare(memory{Bytes: own.Bytes[spareBounce:], Key: own.Key})

	bytes := r.slotsHold.Bytes()
	if r.slots, err = slotsDomain.Register(bytes[:proofWord], rdma.LocalWrite); err != nil {
		return err
	}
	r.inbox.slots = memory{Bytes: bytes, Key: r.slots.LocalKey()}
	if r.side == nil {
		return nil
	}
	word := bytes[proofWord:][:workq.WordSize]
	clear(word)
	// Unlike siw, an iWARP card takes the answer to a read only under a key with a remote right.
	if r.proof, err = r.private.Register(word, rdma.RemoteRead); err == nil && d.info.IWARP && d.attr.VendorID != driver.VendorSoftIWARP {
		r.sink, err = d.domain.Register(own.Bytes[sinkWord:spareBounce], rdma.LocalWrite|rdma.RemoteWrite)
	}
	return err
}

func (r *end) openPair(i int, receiver *pair) error {
	d, p, own := r.at.device, &r.pairs[i], r.outbox.cells
	q := workq.Config{
		Refused: r.refused, ID: r.id(i), Depth: r.depthOf(p), Chain: maxChain, Width: d.sendWidth(), ReadWidth: d.readWidth(),
		Piece: pieceSize, Window: maxUnderWay - pieceSize, Tag: listed, Words: memory{Bytes: own.Bytes[sideWords:], Key: own.Key},
	}
	if r.main == &r.pairs[twin] {
		q.Tag |= registered
	}
	cfg, pd, inlines, receives := r.at.qpConfig(r.member.CQ()), d.pd, []int{0}, 1
	if i == in || i == twin && d.info.IWARP {
		pd = r.pd
	}
	switch {
	case p == r.main:
		q.Spare, q.Words.Bytes, inlines = leftByOps, own.Bytes[mainWords:], inlineSizes
	case i == bulk:
		q.Chain, q.Piece, q.Window, q.Tag, receives = 1, r.at.partSize, math.MaxInt, 0, maxParts
	case i == list:
		q.Chain, q.ReadWidth, q.Window, q.Tag, receives = 1, q.Width, math.MaxInt, 0, listDepth+1
		cfg.RecvSGE = q.Width
	case i == in:
		q.Width, q.ReadWidth = 1, 1
	}
	if p == receiver {
		receives += slots
	}
	cfg.RecvDMABuf = i == bulk || i == list
	cfg.SendDepth, cfg.RecvDepth, cfg.SendSGE = q.Depth, receives, max(q.Width, q.ReadWidth)
	if !d.info.Software {
		cfg.TrafficClass, cfg.ServiceLevel = d.cards.cfg.TrafficClass, d.cards.cfg.ServiceLevel
	}
	qp, err := newQP(pd, cfg, inlines...)
	if err != nil {
		return err
	}
	if !d.lacks(inlineData) {
		q.Inline = min(qp.Capacity().Inline, inlines[0])
	}
	r.mu.Lock() // an event may be looking for its queue pair
	defer r.mu.Unlock()
	p.qp, p.direct = qp, driver.Beneath[driver.QP](qp)
	q.QP = p.direct
	if p.Open(q); i == list {
		into := &r.lists.receives
		into.qp, q.QP, q.ID = p.direct, into, r.id(idMove)
		into.Open(q)
	}
	return nil
}

func (p *port) qpConfig(cq *rdma.CQ) rdma.QPConfig {
	return rdma.QPConfig{SendCQ: cq, Port: p.number, GIDIndex: p.gidIndex}
}

// newQP makes a queue pair with the first of the inline sizes that the device does not refuse.
func newQP(pd *rdma.PD, cfg rdma.QPConfig, inlines ...int) (qp *rdma.QP, err error) {
	for _, cfg.Inline = range inlines {
		if qp, err = mem.MakingRoom(func() (*rdma.QP, error) { return pd.NewQP(cfg) }); err == nil {
			break
		}
	}
	return qp, err
}
