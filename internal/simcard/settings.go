package simcard

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/bits"
	"net/netip"
	"slices"
	"strings"
	"time"
)

// rates gives the codes for a port's width and for the speed of each lane.
var rates = map[int]struct{ width, speed int }{
	10: {1, 8}, 25: {1, 32}, 40: {2, 4}, 50: {1, 64}, 56: {2, 16}, 100: {2, 32}, 200: {2, 64}, 400: {2, 128},
}

const maxPKeys = 128 // MAX_PKEYS in c/simcard.h

func (c Card) check() error {
	if _, ok := rates[c.Gbps]; !ok {
		return fmt.Errorf("%s: no port reports %d Gb/s; see Card.Gbps", c.Name, c.Gbps)
	}
	if !slices.Contains([]int{256, 512, 1024, 2048, 4096}, c.MTU) {
		return fmt.Errorf("%s: the MTU is %d, not a power of two from 256 to 4096", c.Name, c.MTU)
	}
	if len(c.PKeys) > maxPKeys {
		return fmt.Errorf("%s: %d partition keys are more than the %d that a table holds", c.Name, len(c.PKeys), maxPKeys)
	}
	return nil
}

// The kinds of GID, as enum ibv_gid_type has them.
const (
	gidInfiniBand = iota
	gidRoCEv1
	gidRoCEv2
)

type gid struct {
	raw     [16]byte
	kind    int
	foreign bool
}

// netdev returns the interface that a GID is on.
func (g gid) netdev() (name string, index int) {
	switch {
	case g.kind == gidInfiniBand:
		return "", 0
	case g.foreign:
		return "elsewhere0", 1 << 20
	}
	return "lo", 1
}

func (c Card) gids() (table []gid) {
	if c.Link != Ethernet || c.Profile.Node == RNIC {
		prefix := uint64(0xfe80) << 48
		if c.Subnet != 0 {
			prefix = 0xfec0<<48 | uint64(c.Subnet)
		}
		return []gid{{raw: [16]byte(binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, prefix), c.guid))}}
	}
	add := func(addrs []netip.Addr, foreign bool) {
		for _, a := range addrs {
			table = append(table, gid{a.As16(), gidRoCEv1, foreign}, gid{a.As16(), gidRoCEv2, foreign})
		}
	}
	add(c.ForeignAddrs, true)
	add(c.Addrs, false)
	return table
}

func flag(b bool) int {
	if b {
		return 1
	}
	return 0
}

// settings returns the file that c/machine.c reads.
func (m Machine) settings(cards []Card) string {
	var text strings.Builder
	write := func(settings map[string]any) {
		for name, value := range settings {
			fmt.Fprintf(&text, "%s %d\n", name, value)
		}
	}
	write(map[string]any{
		"copy_on_fork": flag(!m.NoCopyOnFork), "mute_channels": flag(m.MuteChannels), "locked_memory": m.LockedMemory,
		"latency": cmp.Or(m.Latency, 20*time.Microsecond), "spin": flag(m.Spin), "journal": flag(m.journal),
	})
	for i, c := range cards {
		fmt.Fprintln(&text, "card", i)
		write(c.settings())
		write(c.Profile.settings())
		for _, key := range c.PKeys {
			fmt.Fprintln(&text, "pkey", key)
		}
		for _, g := range c.gids() {
			_, index := g.netdev()
			fmt.Fprintf(&text, "gid %x %d %d %d\n", g.raw, g.kind, index, flag(g.foreign))
		}
	}
	return text.String()
}

func (c Card) settings() map[string]any {
	return map[string]any{
		"guid": c.guid, "lid": c.lid, "link_layer": c.Link % Unspecified, "mtu": bits.Len(uint(c.MTU) / 256),
		"width": rates[c.Gbps].width, "speed": rates[c.Gbps].speed, "bytes_per_second": c.BytesPerSecond,
		"fabric": c.Fabric, "subnet": c.Subnet, "needs_grh": flag(c.NeedsGRH), "forbidden": flag(c.Forbidden),
		"refuses_relaxed": flag(c.RefusesRelaxed),
		"broken_binds":    flag(c.BrokenBinds), "broken_window_atomics": flag(c.BrokenWindowAtomics),
		"swapped_atomics": flag(c.SwappedAtomics),
	}
}

func (p Profile) settings() map[string]any {
	const manySRQs = 1 << 15
	return map[string]any{
		"vendor": p.Vendor, "part": p.Part, "iwarp": flag(p.Node == RNIC), "services": p.Services,
		"opcodes": p.Opcodes, "atomics": flag(p.Opcodes&atomics != 0),
		"window_caps": p.Windows, "has_alloc_mw": flag(!p.NoAllocMW), "max_srq": manySRQs * flag(p.SRQ),
		"max_depth": p.MaxDepth, "max_cqe": p.MaxCQDepth, "max_sge": p.MaxSGE, "max_read_sge": p.MaxReadSGE,
		"max_reads": p.MaxReads, "max_message": p.MaxMessage,
		"max_inline": p.MaxInline, "inline_grant": p.InlineGrant, "ignores_inline": flag(p.IgnoresInline),
		"drops_read_sges": flag(p.DropsReadSGEs), "read_queue": p.ReadQueue, "posts_only_in_rts": flag(p.PostsOnlyInRTS),
		"repeats_first_sge": flag(p.RepeatsFirstSGE), "inlines_first_sge": flag(p.InlinesFirstSGE),
		"assumes_sge": p.AssumesSGE, "assumes_recv_sge": flag(p.AssumesRecvSGE), "no_solicited_arm": flag(p.NoSolicitedArm),
	}
}
