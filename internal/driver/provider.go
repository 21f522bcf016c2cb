package driver

import (
	"cmp"
	"math"
)

// Provider is what rdma-core's source shows of a family of cards, and verbs
// cannot be asked. It holds for every release from 39 on, since a provider does
// not tell its version. The zero value trusts it with no inline data.
type Provider struct {
	// MaxInline caps the inline size that it grants. Some providers grant any
	// size and then ignore the flag, so that the card reads the buffer later.
	MaxInline int
	// InlinesOneSGE says that it may copy only the first SGE of an inline request.
	InlinesOneSGE bool
	// MaxSGE, unless 0, caps the SGEs of a request or a receive.
	MaxSGE int
	// Brief says that its posts and polls never wait: for firmware, for a
	// congested doorbell, or for the kernel to transmit.
	Brief bool
	// MaxPostedReads, unless 0, is how many reads a queue pair holds, whatever its depth.
	MaxPostedReads int
	// NoSolicitedEvents says that a CQ cannot be armed for solicited messages alone.
	NoSolicitedEvents bool
	NoSendInvalidate  bool
}

// ProviderOf recognises a kernel device by its vendor ID.
func ProviderOf(vendorID uint32) Provider { return providers[vendorID] }

// SGEs returns how many of the SGEs that a device claims may be used.
func (p Provider) SGEs(claimed int) int { return min(claimed, cmp.Or(p.MaxSGE, claimed)) }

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
	0x1d0f: {MaxInline: asGranted, Brief: true}, // efa
	0x1dd8: {MaxInline: asGranted, Brief: true}, // ionic
	0x1ded: {MaxInline: asGranted, Brief: true}, // erdma

	// bnxt_re paces its doorbells by spinning. Releases 47 to 56 corrupt inline data that they push (9558f227b).
	0x14e4: {MaxInline: 0},
	// hns has firmware fail a queue pair during a poll. Before release 46, inline data
	// that does not fit in the request itself can overrun its queue (cd9c9ea51).
	0x19e5: {MaxInline: 32},
	// irdma has firmware flush a post to a failed queue pair, and gathers inline data only from release 44 (c87c1dfb3).
	0x8086: {MaxInline: asGranted, InlinesOneSGE: true},
	// mana polls as hns does. Before release 61 every SGE of a list is a copy of the first (dc9f5515a).
	0x1414: {MaxSGE: 1, MaxPostedReads: 128, NoSolicitedEvents: true, NoSendInvalidate: true},
}
