package verbs

import (
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/rdma"
)

// maxWidth keeps a card's work requests, and so its queues, small.
const maxWidth = 12

// admit notes the port's limits, or says why its card cannot keep the runtime's promises.
func (p *port) admit(attr rdma.PortAttr) error {
	d := p.device
	// Some drivers report no largest message, and Soft-RoCE does not keep to its own.
	if p.partSize = maxPartSize; attr.MaxMessageSize != 0 && d.attr.VendorID != driver.VendorSoftRoCE {
		p.partSize = int(min(attr.MaxMessageSize, maxPartSize))
	}
	for _, limit := range [...]struct {
		what       string
		has, needs int
	}{
		{"requests in a queue", d.attr.MaxQPDepth, mainDepth},
		{"entries in a completion queue", d.attr.MaxCQDepth, everyRequest},
		{"reads in flight", min(d.attr.MaxReadsIssued, d.attr.MaxReadsServed), 1},
		{"bytes in a message", p.partSize, maxUnderWay},
	} {
		if limit.has < limit.needs {
			return fmt.Errorf("it allows %d %s, and the runtime needs %d; use another card", limit.has, limit.what, limit.needs)
		}
	}
	if f := d.trial.found.Load(); f != nil {
		return f.refusal()
	}
	return nil
}

// sendWidth is how many regions one send or write may gather.
func (d *device) sendWidth() int {
	if d.lacks(gatheredWrites) {
		return 1
	}
	return min(maxWidth, d.attr.MaxSGE)
}

// readWidth is how many regions one read may fill.
func (d *device) readWidth() int {
	if d.info.IWARP || d.lacks(scatteredReads) {
		return 1
	}
	return max(min(maxWidth, d.attr.MaxSGE, d.attr.MaxReadSGE), 1)
}
