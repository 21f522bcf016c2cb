package simcard

// Paths that start with providers/ are rdma-core's, as of version 64 unless one is named.
// The rest are under drivers/infiniband in Linux 6.12, or for ionic in a later version.
//
// A limit marked "chosen" comes from firmware, so that no source shows it. Speeds are
// chosen too. The other providers' are cut to 30 SGEs and 8,192 requests, for libmlx5 to hold.

// Profiles lists them all.
var Profiles = []Profile{MLX5, Mana, HFI1, QIB, HNS, EFA, IRDMA, BnxtRE, ERDMA, CXGB4, Ionic}

// MLX5 is a ConnectX-6. Its firmware gives its identity and limits (hw/mlx5/main.c).
var MLX5 = Profile{
	Name: "mlx5", Prefix: "mlx5_", Driver: "mlx5_core", Vendor: 0x02c9, PCIVendor: 0x15b3, Part: 0x101b,
	Node: ChannelAdapter, Link: InfiniBand, Gbps: 400,
	Services: RC | UC | UD | DC, Opcodes: plain | atomics | Invalidate | Bind | SendInvalidate,
	Windows: Type1 | Type2B, SRQ: true,
	MaxDepth: 32768, MaxCQDepth: 1<<22 - 1, MaxSGE: 30, MaxReadSGE: 30, MaxReads: 16, MaxMessage: 1 << 30, // chosen
}

// Mana is Azure's adapter.
var Mana = Profile{
	// hw/mana/main.c leaves both IDs 0 in Linux 6.12, and gives these in later versions.
	Name: "mana", Prefix: "mana_", Driver: "mana", Vendor: 0x1414, Part: 3,
	Node: ChannelAdapter, Link: Ethernet, Gbps: 200,
	Services: RC,    // providers/mana/qp.c: mana_create_qp
	Opcodes:  plain, // providers/mana/wr.c: is_opcode_supported
	// providers/mana/wr.c never looks at the flag, and qp.c never at the size.
	InlineGrant: GrantUnchecked, IgnoresInline: true,
	ReadQueue:       4096, // providers/mana/qp.c: get_queue_size gives one page, whatever the depth
	PostsOnlyInRTS:  true, // providers/mana/wr.c: mana_ib_post_send
	NoSolicitedArm:  true, // providers/mana/cq.c: mana_arm_cq
	RepeatsFirstSGE: true, // providers/mana/wr.c: gdma_write_sge, in versions 53 to 60
	// hw/mana/main.c gives one limit for the depth of every queue.
	MaxDepth: 8192, MaxCQDepth: 8192, MaxSGE: 15, MaxReadSGE: 15, MaxReads: 16, MaxMessage: 1 << 30, // chosen
}

// HFI1 is Omni-Path, whose verbs are the kernel's software.
var HFI1 = Profile{
	// hw/hfi1/verbs.c gives the OUI of its GUID as the vendor, and the limits.
	Name: "hfi1", Prefix: "hfi1_", Driver: "hfi1", Vendor: 0x001175, PCIVendor: 0x8086, Part: 0x24f0,
	Node: ChannelAdapter, Link: InfiniBand, Gbps: 100,
	Services: RC | UC | UD, SRQ: true,
	Opcodes: plain | atomics | Invalidate | SendInvalidate, // hw/hfi1/qp.c: hfi1_post_parms
	// sw/rdmavt/qp.c sets max_inline_data to 0, and never looks at the flag.
	InlineGrant: GrantClamped, IgnoresInline: true, NoAllocMW: true,
	MaxDepth: 8192, MaxCQDepth: 0x2fffff, MaxSGE: 30, MaxReadSGE: 30, MaxReads: 16, MaxMessage: 1 << 31,
}

// QIB is TrueScale, which shares sw/rdmavt with HFI1.
var QIB = Profile{
	Name: "qib", Prefix: "qib", Driver: "ib_qib", Vendor: 0x001175, PCIVendor: 0x1077, Part: 0x7322, // hw/qib/qib_verbs.c
	Node: ChannelAdapter, Link: InfiniBand, Gbps: 40,
	Services: RC | UC | UD, SRQ: true,
	Opcodes:     plain | atomics, // hw/qib/qib_qp.c: qib_post_parms
	InlineGrant: GrantClamped, IgnoresInline: true, NoAllocMW: true,
	MaxDepth: 8192, MaxCQDepth: 0x2ffff, MaxSGE: 30, MaxReadSGE: 30, MaxReads: 16, MaxMessage: 1 << 31,
}

// HNS is HiSilicon's HIP08.
var HNS = Profile{
	Name: "hns", Prefix: "hns_", Driver: "hns3", Vendor: 0x19e5, Part: 0xa222, // providers/hns/hns_roce_u.c
	Node: ChannelAdapter, Link: Ethernet, Gbps: 100,
	Services: RC | UD, SRQ: true, // hw/hns/hns_roce_qp.c: check_qp_type
	Opcodes: plain | atomics | SendInvalidate, NoAllocMW: true, // providers/hns/hns_roce_u_hw_v2.c
	// get_max_inline_data in providers/hns/hns_roce_u_verbs.c clamps to the firmware's size, and
	// check_inl_data_len in hns_roce_u_hw_v2.c refuses more. 32 bytes fit in a request itself.
	InlineGrant: GrantClamped, MaxInline: 32,
	MaxDepth: 8192, MaxCQDepth: 1<<22 - 1, MaxSGE: 30, MaxReadSGE: 30, MaxReads: 128, MaxMessage: 1 << 31, // chosen
}

// EFA is Amazon's adapter. Its own service, SRD, is left out.
var EFA = Profile{
	Name: "efa", Prefix: "efa_", Driver: "efa", Vendor: 0x1d0f, Part: 0xefa1,
	Node: UnspecifiedNode, // hw/efa/efa_main.c
	// hw/efa/efa_verbs.c: the port is always active, with no link layer, no LID, and messages of one MTU.
	Link: Unspecified, Gbps: 100, MaxMessage: 4096,
	Services: UD, Opcodes: Send | SendImm, NoAllocMW: true, // providers/efa/verbs.c: efa_create_qp
	InlineGrant: GrantOrRefuse,                                                       // hw/efa/efa_verbs.c: efa_qp_validate_cap
	MaxInline:   32, MaxDepth: 4096, MaxCQDepth: 1<<16 - 1, MaxSGE: 2, MaxReadSGE: 1, // chosen
}

// IRDMA is Intel's E810 in RoCE mode. With Node set to RNIC and only RC, it is in iWARP mode.
var IRDMA = Profile{
	Name: "irdma", Prefix: "irdma", Driver: "ice", Vendor: 0x8086, Part: 0x1592,
	Node: ChannelAdapter, Link: Ethernet, Gbps: 100,
	// hw/irdma/verbs.c claims no atomics and no SRQ, and of windows only type 1, though it makes both.
	Services: RC | UD, Windows: Type1,
	Opcodes:     plain | Invalidate | Bind | SendInvalidate, // providers/irdma/uverbs.c
	InlineGrant: GrantOrRefuse,                              // providers/irdma/uverbs.c: irdma_ucreate_qp
	MaxInline:   101, MaxSGE: 13, MaxReadSGE: 13,            // hw/irdma/user.h
	AssumesSGE: Write | Read, AssumesRecvSGE: true, // providers/irdma/uk.c
	InlinesFirstSGE: true,                        // providers/irdma/uverbs.c: irdma_upost_send, before version 44
	MaxReads:        127,                         // hw/irdma/icrdma_hw.h
	MaxDepth:        4063, MaxCQDepth: 1<<20 - 1, // chosen
	MaxMessage: 1<<31 - 1, // hw/irdma/user.h
}

// BnxtRE is Broadcom's BCM57508.
var BnxtRE = Profile{
	Name: "bnxt_re", Prefix: "bnxt_re", Driver: "bnxt_en", Vendor: 0x14e4, Part: 0x1750,
	Node: ChannelAdapter, Link: Ethernet, Gbps: 200,
	// hw/bnxt_re/ib_verbs.c claims windows, which providers/bnxt_re/main.c cannot make.
	Windows: Type1 | Type2B, NoAllocMW: true, SRQ: true,
	Services: RC | UD, Opcodes: plain | atomics | SendInvalidate, // providers/bnxt_re/verbs.c
	// bnxt_re_get_sq_slots in providers/bnxt_re/verbs.c: the bytes must fit in the room of the SGEs.
	InlineGrant: GrantOrRefuse, MaxInline: 96, MaxSGE: 6, MaxReadSGE: 6,
	MaxReads: 126,                                              // hw/bnxt_re/qplib_sp.h
	MaxDepth: 8192, MaxCQDepth: 1<<20 - 1, MaxMessage: 1 << 30, // chosen
}

// ERDMA is Alibaba's adapter, in iWARP mode.
var ERDMA = Profile{
	Name: "erdma", Prefix: "erdma_", Driver: "erdma", Vendor: 0x1ded, Part: 0x107f,
	Node: RNIC, Link: Ethernet, Gbps: 100, // hw/erdma/erdma_main.c
	// hw/erdma/erdma_verbs.c takes RC alone, without an SRQ, and refuses more inline bytes than six SGEs hold.
	Services: RC, InlineGrant: GrantOrRefuse, MaxInline: 96, MaxMessage: 1<<32 - 1,
	Opcodes: plain | atomics | SendInvalidate, NoAllocMW: true, // providers/erdma/erdma_verbs.c
	DropsReadSGEs: true,                                          // providers/erdma/erdma_verbs.c reads the first SGE, and never their number
	MaxDepth:      8192, MaxSGE: 1, MaxReadSGE: 1, MaxReads: 128, // ERDMA_MAX_* in hw/erdma; receives have one SGE
	MaxCQDepth: 1<<20 - 1, // chosen
}

// CXGB4 is Chelsio's T6.
var CXGB4 = Profile{
	Name: "cxgb4", Prefix: "cxgb4_", Driver: "cxgb4", Vendor: 0x1425, Part: 0x6407,
	// hw/cxgb4/provider.c, and for the service qp.c.
	Node: RNIC, Link: Ethernet, Gbps: 100, Services: RC, SRQ: true,
	Windows: Type1, MaxSGE: 4, MaxReadSGE: 1, MaxMessage: 1<<32 - 1,
	// providers/cxgb4/qp.c has no send with an immediate, and checks the inline size only at a post.
	Opcodes: Write | WriteImm | Send | Read | SendInvalidate, NoAllocMW: true,
	InlineGrant: GrantUnchecked, MaxInline: 280, // providers/cxgb4/t4.h
	MaxDepth: 8192, MaxCQDepth: 1<<16 - 1, MaxReads: 32, // chosen
}

// Ionic is AMD Pensando's adapter.
var Ionic = Profile{
	Name: "ionic", Prefix: "ionic_", Driver: "ionic", Vendor: 0x1dd8, Part: 0x1002,
	// hw/ionic/ionic_ibdev.c claims windows and atomics but no SRQ, and ionic_ibdev.h has the limits.
	Node: ChannelAdapter, Link: Ethernet, Gbps: 400,
	Windows: Type1 | Type2B, MaxSGE: 8, MaxReadSGE: 8, MaxReads: 16, MaxMessage: 1 << 31,
	// providers/ionic/ionic_verbs.c, where ionic_qp_sq_init refuses what the firmware's stride cannot hold.
	Services: RC | UD, Opcodes: plain | atomics | Invalidate | Bind | SendInvalidate, InlineGrant: GrantOrRefuse,
	MaxInline: 224, MaxDepth: 8192, MaxCQDepth: 1<<16 - 101, // chosen
}
