//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func attribute(path ...string) string {
	return strings.TrimSpace(string(must(os.ReadFile(filepath.Join(path...)))))
}

// portInC is struct ibv_port_attr.
type portInC struct {
	_                                    [43]byte
	width, speed, _, linkLayer, needsGRH uint8
	_                                    [16]byte
}

func queryPortInC() (port portInC) {
	cFunction[func(uintptr, uint8, *portInC) int32]("ibv_query_port")(openInC(), 1, &port)
	return port
}

func TestCardShowsItsSettings(t *testing.T) {
	ib := simcard.Card{Name: "ibp3s0", NUMANode: 1, Gbps: 25, NeedsGRH: true, PKeys: []uint16{0x7fff, 0x8001}}
	pod := simcard.Card{Link: simcard.Ethernet, DefaultTOS: 106, GlobalTrafficClass: 96, ForeignAddrs: []netip.Addr{netip.MustParseAddr("192.0.2.9")}}
	simcard.Run(t, machine(ib, pod), func(c cards) {
		listed := must(ibv.Devices())
		equal(t, "the list", fmt.Sprint(len(listed), listed[0].Name, listed[0].NUMANode, listed[1].Name), "2ibp3s01mlx5_1")
		port := queryPortInC()
		equal(t, "the width, the speed and the flags", [3]uint8{port.width, port.speed, port.needsGRH}, [3]uint8{1, 32, 1})
		var key [2]byte
		cFunction[func(uintptr, uint8, int32, *[2]byte) int32]("ibv_query_pkey")(openInC(), 1, 1, &key)
		equal(t, "the second partition key", key, [2]byte{0x80, 1})

		sysfs := cFunction[func() string]("ibv_get_sysfs_path")()
		equal(t, "the default", attribute(sysfs, "kernel/config/rdma_cm/mlx5_1/ports/1/default_roce_tos"), "106")
		equal(t, "the global class", attribute(c[1].Sysfs(), "tc/1/traffic_class"), "Global tclass=96")
		dev := must(ibv.Open("mlx5_1"))
		for index, want := range map[int]string{1: "192.0.2.9 2 1048576 elsewhere0", 2: "127.0.0.2 1 1 lo"} {
			e := must(dev.GID(1, index))
			netdev := attribute(c[1].Sysfs(), "ports/1/gid_attrs/ndevs", fmt.Sprint(index))
			equal(t, "a GID", fmt.Sprintf("%v %d %d %s", netip.AddrFrom16(e.GID).Unmap(), e.Type, e.IfIndex, netdev), want)
		}
		gives(t, "an empty entry", errorOf(dev.GID(1, 4)), syscall.ENODATA)
	})
}

func TestCardTellsWhatItWasAsked(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{PKeys: []uint16{0x7fff, 0xffff}}, simcard.Card{}), func(c cards) {
		a, b := unconnected(t, c[0], c[1])
		a.attr.PKeyIndex = 1
		p := &a.attr.Path
		p.Global, p.ServiceLevel, p.TrafficClass, p.FlowLabel = true, 3, 104, 77
		connect(a, b)
		equal(t, "the paths", fmt.Sprint(c[0].Paths()), fmt.Sprint([]simcard.Path{{
			QPN: a.qp.Number(), PeerQPN: b.qp.Number(), PKeyIndex: 1, MTU: 1024, LID: 2, ServiceLevel: 3,
			Global: true, TrafficClass: 104, HopLimit: 64, FlowLabel: 77,
		}}))
		equal(t, "the peer's header", c[1].Paths()[0].Global, false)

		relaxed := must(a.pd.Register(a.buf[:100], driver.LocalWrite|simcard.RelaxedOrdering))
		equal(t, "the region", c[0].Regions()[1], simcard.Region{Key: relaxed.RemoteKey(), Len: 100, Access: 1 | simcard.RelaxedOrdering})

		a.ends("a write", a.on(b, driver.OpWrite, 100), driver.Success)
		a.ends("a read", a.on(b, driver.OpRead, 10), driver.Success)
		got := c[0].Counts()
		got.Pinned, got.Rounds = 0, 0
		equal(t, "the counts", got, simcard.Counts{Opens: 2, Objects: 5, Writes: 1, Reads: 1, Bytes: 110})
	})
}

func TestCardIsUnplugged(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{}, simcard.Card{}), func(c cards) {
		a, b := pair(t, c[0], c[1])
		channel := must(a.dev.NewChannel())
		must(a.qp.PostRecv([]driver.RecvRequest{{}}))
		c[0].Unplug()
		equal(t, "the event", a.event(), driver.EventType(rdma.EventDeviceFatal))
		gives(t, "its channel", errorOf(channel.NextEvent()), syscall.EIO)
		gives(t, "a command", errorOf(a.dev.NewPD()), syscall.EIO)
		equal(t, "its objects", c[0].Counts().Objects, 0)
		check(a.try(a.on(b, driver.OpWrite, 8))) // a post is only a store to memory
		a.quiet()
		gives(t, "opening it", errorOf(ibv.Open(c[0].Name)), syscall.ENODEV)
		b.ends("a write to it", b.on(a, driver.OpWrite, 8), driver.RetriesExceeded)
	})
}

func TestCardThatIsForbiddenCostsTheLibraryFiveSeconds(t *testing.T) {
	t.Parallel()
	simcard.Run(t, machine(simcard.Card{Forbidden: true}), func(c cards) {
		equal(t, "the devices", len(must(ibv.Devices())), 1)
		start := time.Now()
		equal(t, "the context", openInC(), 0)
		equal(t, "it waited", time.Since(start) >= 5*time.Second, true)
		equal(t, "the attempts", c[0].Counts().Opens, 3)
		c[0].Forbid(false)
		must(ibv.Open(c[0].Name))
	})
}

func TestCardHasWindowsThatFail(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{BrokenBinds: true}, simcard.Card{BrokenWindowAtomics: true}), func(c cards) {
		a, _ := pair(t, c[0], c[0])
		a.bind(must(a.pd.NewWindow()), a.mr, driver.BindError)

		a, b := pair(t, c[1], c[1])
		key := b.bind(must(b.pd.NewWindow()), b.mr, driver.Success)
		a.ends("an atomic on a region", a.on(b, driver.OpFetchAdd, 8), driver.Success)
		a.ends("a write through the window", keyed(a.on(b, driver.OpWrite, 8), key), driver.Success)
		a.ends("an atomic through it", keyed(a.on(b, driver.OpFetchAdd, 8), key), driver.RemoteAccessError)
	})
}

func TestCardKernelSaysWhetherForkCopies(t *testing.T) {
	const disabled, unneeded = 0, 2
	for name, want := range map[string]int32{"old": disabled, "new": unneeded} {
		t.Run(name, func(t *testing.T) {
			simcard.Run(t, simcard.Machine{NoCopyOnFork: name == "old"}, func(cards) {
				equal(t, "the answer", cFunction[func() int32]("ibv_is_fork_initialized")(), want)
			})
		})
	}
}
