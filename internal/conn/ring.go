package conn

import (
	"github.com/verbena-rdma/verbena/internal/credit"
	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/wire"
)

// A connection's own memory is 128 KiB, in cells of one frame each.
const (
	stagingCells = 14

	firstStagingCell = credit.Slots // the receive slots come first
	inlineCell       = firstStagingCell + stagingCells
	wordsCell        = inlineCell + 1 // an atomic's result for each run of the send queue, then the proof word
	ringSize         = (wordsCell + 1) * wire.FrameSize

	proofOffset = wordsCell*wire.FrameSize + 8*sendEntries
)

// cardQueueBytes is about what a card locks for a connection's queue pairs and
// its part of a completion queue: 94 KiB on mlx5.
const cardQueueBytes = 96 << 10

// ring is the registered memory that frames pass through.
type ring struct {
	admission mem.Admission
	hold      mem.Use
	bytes     []byte
	addr      uint64
	key       uint32
}

// open also claims the locked memory of the whole connection.
func (r *ring) open(a *mem.Allocator, d *Device) (err error) {
	locked := ringSize
	if d.attr.VendorID != driver.VendorSoftRoCE && d.attr.VendorID != driver.VendorSoftIWARP {
		locked += cardQueueBytes
	}
	if r.admission, err = d.domain.Admit(locked); err != nil {
		return err
	}
	region, err := a.AllocInternal(ringSize)
	if err != nil {
		r.close()
		return err
	}
	err = r.hold.Begin(region, true)
	if err == nil {
		r.bytes, r.addr = r.hold.Bytes(), region.Addr()
		r.key, err = r.hold.Key(d.domain)
	}
	_ = region.Free() // the hold keeps it until close
	if err != nil {
		r.close()
	}
	return err
}

func (r *ring) close() {
	r.bytes = nil
	r.hold.End()
	r.admission.End()
}

func (r *ring) cell(i, n int) []byte { return r.bytes[i*wire.FrameSize:][:n] }

func (r *ring) sge(offset, n int) driver.SGE {
	return driver.SGE{Addr: r.addr + uint64(offset), Len: uint32(n), Key: r.key}
}

func wordOffset(entry uint32) int { return wordsCell*wire.FrameSize + 8*int(entry) }
