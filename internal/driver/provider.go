package driver

import "math"

// Provider is what rdma-core's source shows of a family of cards, and verbs
// cannot be asked. The zero value trusts it with nothing.
type Provider struct {
	// MaxInline caps the inline size that it grants. Some providers grant any
	// size and then ignore the flag, so that the card reads the buffer later.
	MaxInline int
	// Brief says that its posts and polls never wait: for firmware, for a
	// congested doorbell, or for the kernel to transmit.
	Brief bool
	// MaxPostedReads, unless 0, is how many reads of one SGE a queue pair holds,
	// whatever its depth. Fewer fit if they have more SGEs.
	MaxPostedReads int
	// NoSolicitedEvents says that a CQ cannot be armed for solicited messages alone.
	NoSolicitedEvents bool
	NoSendInvalidate  bool
}

// ProviderOf recognises a kernel device by its vendor ID.
func ProviderOf(vendorID uint32) Provider { return providers[vendorID] }

// QPFailed is the error of a post that a provider refused because the queue pair
// with this number had failed. Most take the request, and flush it.
type QPFailed uint32

func (QPFailed) Error() string { return "the queue pair has failed" }

const asGranted = math.MaxInt32

// hfi1 and qib need no entry: they ignore the inline flag, and the kernel transmits in a post.
var providers = map[uint32]Provider{
	VendorMellanox:  {MaxInline: asGranted, Brief: true},
	VendorSoftRoCE:  {MaxInline: asGranted, Brief: true},
	VendorSoftIWARP: {MaxInline: asGranted, NoSolicitedEvents: true}, // a post transmits

	0x1077: {MaxInline: 256},                    // qedr
	0x1425: {MaxInline: 280},                    // cxgb4 grants any size, and may have the kernel ring its doorbell
	0x14e4: {MaxInline: asGranted},              // bnxt_re paces its doorbells by spinning
	0x19e5: {MaxInline: asGranted},              // hns has firmware fail a queue pair during a poll
	0x1d0f: {MaxInline: asGranted, Brief: true}, // efa
	0x1dd8: {MaxInline: asGranted, Brief: true}, // ionic
	0x1ded: {MaxInline: asGranted, Brief: true}, // erdma
	0x8086: {MaxInline: asGranted},              // irdma has firmware flush a post to a failed queue pair

	0x1414: {MaxPostedReads: 128, NoSolicitedEvents: true, NoSendInvalidate: true}, // mana polls as hns does
}
