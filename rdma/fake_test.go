package rdma

import (
	"errors"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// fakeDevice has ports and GID tables that no test machine has. Its queue pairs
// only remember what they were told.
type fakeDevice struct {
	driver.Device
	vendor     uint32
	ports      []driver.PortAttr
	gids       map[int]driver.GIDEntry
	unreadable int
	open       int
	qp         fakeQP
}

type (
	fakePD struct {
		driver.PD
		dev *fakeDevice
	}
	fakeCQ struct{ driver.CQ }
	fakeQP struct {
		driver.QP
		path driver.Path
	}
)

func (f *fakeDevice) Attr() (driver.DeviceAttr, error) {
	return driver.DeviceAttr{VendorID: f.vendor, Ports: len(f.ports), MaxQPDepth: 1, MaxCQDepth: 1}, nil
}

func (f *fakeDevice) GID(_ uint8, index int) (driver.GIDEntry, error) {
	entry, found := f.gids[index]
	switch {
	case index == f.unreadable:
		return entry, syscall.EPERM
	case !found:
		return entry, syscall.ENODATA
	}
	return entry, nil
}

func (f *fakeDevice) Port(n uint8) (driver.PortAttr, error)        { return f.ports[n-1], nil }
func (f *fakeDevice) NewPD() (driver.PD, error)                    { return fakePD{dev: f}, nil }
func (f *fakeDevice) NewCQ(int, driver.Channel) (driver.CQ, error) { return fakeCQ{}, nil }
func (f *fakeDevice) Close() error                                 { f.open--; return nil }
func (fakeCQ) Depth() int                                          { return 1 }
func (p fakePD) NewQP(driver.QPConfig) (driver.QP, error)          { return &p.dev.qp, nil }
func (*fakeQP) Number() uint32                                     { return 7 }
func (*fakeQP) Capacity() driver.Capacity                          { return driver.Capacity{} }

func (p fakePD) NewAH(path driver.Path) (driver.AH, error) {
	p.dev.qp.path = path
	return nil, syscall.ETIMEDOUT
}

func (q *fakeQP) Modify(a *driver.QPAttr, mask driver.AttrMask) error {
	if mask&driver.AttrPath != 0 {
		q.path = a.Path
	}
	return nil
}

func fakePort(state driver.PortState, layer driver.LinkLayer) driver.PortAttr {
	return driver.PortAttr{State: state, LinkLayer: layer, ActiveMTU: 1024, GIDTableLen: 300}
}

var (
	livePort = fakePort(driver.PortActive, driver.LinkEthernet)
	deadPort = fakePort(driver.PortState(PortDown), driver.LinkEthernet)
)

func gidOf(addr string) GID { return netip.MustParseAddr(addr).As16() }

func v1(addr string) driver.GIDEntry {
	return driver.GIDEntry{GID: driver.GID(gidOf(addr)), Type: driver.GIDRoCEv1}
}

func v2(addr string) driver.GIDEntry {
	return driver.GIDEntry{GID: driver.GID(gidOf(addr)), Type: driver.GIDRoCEv2}
}

func succeed[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func (f *fakeDevice) device() *Device {
	if f.ports == nil {
		f.ports = []driver.PortAttr{livePort}
	}
	return succeed(newDevice(DeviceInfo{Name: "fake0"}, f))
}

func (f *fakeDevice) queuePair(cfg QPConfig) (*QP, error) {
	d := f.device()
	cfg.SendCQ = succeed(d.NewCQ(CQConfig{}))
	return succeed(d.NewPD()).NewQP(cfg)
}

func wantError(t *testing.T, err, target error, words string) {
	t.Helper()
	if !errors.Is(err, target) || !strings.Contains(err.Error(), words) {
		t.Errorf("got %v, want %q that mentions %q", err, target, words)
	}
}

type table = map[int]driver.GIDEntry

func TestRecommendedGID(t *testing.T) {
	full := table{
		0: v1("fe80::1"), 1: v2("fe80::1"), 2: v1("192.0.2.1"), 4: v2("169.254.0.1"), 5: v2("2001:db8::1"),
		9: v2("192.0.2.1"), 12: v2("198.51.100.1"),
	}
	for name, c := range map[string]struct {
		gids       table
		unreadable int
		local      string
		want       int
	}{
		"routable IPv4 on RoCE v2":         {full, -1, "", 9},
		"the next when that is unreadable": {full, 9, "", 12},
		"the local address":                {full, -1, "198.51.100.1", 12},
		"a mapped local address, on v2":    {full, -1, "::ffff:192.0.2.1", 9},
		"a local address with a zone":      {full, -1, "fe80::1%eth0", 1},
		"the best when none is local":      {full, -1, "127.0.0.1", 9},
		"an IPv6-only port":                {table{0: v2("fe80::1"), 200: v2("2001:db8::1")}, -1, "", 200},
		"link-local v2 before any v1":      {table{0: v1("192.0.2.1"), 3: v2("fe80::1")}, -1, "", 3},
		"not an entry of zeros":            {table{0: {}, 1: v1("fe80::1")}, -1, "", 1},
		"not an index that no path holds":  {table{1: v1("fe80::1"), 256: v2("192.0.2.1")}, -1, "", 1},
		"InfiniBand first":                 {table{0: v2("192.0.2.1"), 1: {GID: driver.GID(gidOf("fe80::2"))}}, -1, "", 1},
	} {
		local, _ := netip.ParseAddr(c.local) // "" gives the zero address
		got, err := (&fakeDevice{gids: c.gids, unreadable: c.unreadable}).device().RecommendedGID(1, local)
		if err != nil || got.Index != c.want {
			t.Errorf("%s: got %v, %v; want index %d", name, got, err, c.want)
		}
	}
	if got := succeed((&fakeDevice{gids: full, unreadable: 4}).device().GIDs(1)); len(got) != len(full)-1 {
		t.Errorf("the table is %v", got)
	}
	_, err := new(fakeDevice).device().RecommendedGID(1, netip.Addr{})
	wantError(t, err, syscall.EADDRNOTAVAIL, "give it an address")
}

func TestConnectLooksItsGIDUpAfresh(t *testing.T) {
	peer := Endpoint{QPN: 9, GID: gidOf("192.0.2.2")}
	f := &fakeDevice{gids: table{1: v2("192.0.2.1")}}
	qp := succeed(f.queuePair(QPConfig{}))

	f.ports[0] = deadPort
	wantError(t, qp.Connect(peer), syscall.ENETDOWN, "port 1 is down")
	f.ports[0], f.gids = livePort, table{1: v2("198.51.100.1"), 2: v1("192.0.2.1")}
	wantError(t, qp.Connect(peer), syscall.EADDRNOTAVAIL, "no longer has the GID ::ffff:192.0.2.1")
	f.gids[6] = v2("192.0.2.1")
	wantError(t, qp.Connect(Endpoint{QPN: 9, GID: gidOf("2001:db8::2")}), syscall.EINVAL, "different IP versions")
	want := driver.Path{Port: 1, Global: true, GID: driver.GID(peer.GID), GIDIndex: 6, HopLimit: 64}
	if err := qp.Connect(peer); err != nil || f.qp.path != want {
		t.Errorf("got %+v, %v; want %+v", f.qp.path, err, want)
	}
}

func TestChosenGIDIndex(t *testing.T) {
	f := &fakeDevice{gids: table{1: v2("192.0.2.1"), 3: v2("2001:db8::1")}, unreadable: 4}
	if got := succeed(f.queuePair(QPConfig{GIDIndex: new(3)})).Endpoint().GID; got != gidOf("2001:db8::1") {
		t.Errorf("the GID is %v", got)
	}
	for index, words := range map[int]string{
		2: "is empty; the table holds [1: ::ffff:192.0.2.1 (RoCE v2), 3: ", 4: "cannot be read", 257: "is out of range",
	} {
		_, err := f.queuePair(QPConfig{GIDIndex: &index})
		wantError(t, err, syscall.EINVAL, words)
	}
}

func TestAddressHandleTakesAGIDOfThePeersKind(t *testing.T) {
	f := &fakeDevice{gids: table{1: v2("fe80::1"), 2: v2("192.0.2.1"), 3: v2("2001:db8::1")}}
	pd := succeed(f.device().NewPD())
	for peer, words := range map[string]string{
		"fe80::2": "index 1 of port 1 to GID fe80::2", "192.0.2.2": "index 2", "2001:db8::2": "index 3",
	} {
		_, err := pd.NewAH(Path{GID: gidOf(peer)})
		wantError(t, err, syscall.ETIMEDOUT, words)
	}
}

func TestInfiniBandOnASecondPort(t *testing.T) {
	f := &fakeDevice{
		ports: []driver.PortAttr{fakePort(driver.PortState(PortInit), driver.LinkInfiniBand), fakePort(driver.PortActive, driver.LinkInfiniBand)},
		gids:  table{1: {GID: driver.GID(gidOf("fe80::1"))}},
	}
	_, err := f.queuePair(QPConfig{Port: 1})
	wantError(t, err, syscall.ENETDOWN, "subnet manager")
	qp := succeed(f.queuePair(QPConfig{ServiceLevel: 5}))
	wantError(t, qp.Connect(Endpoint{QPN: 9, GID: gidOf("fe80::2")}), syscall.EINVAL, "LID is missing")
	if err := qp.Connect(Endpoint{QPN: 9, LID: 4}); err != nil || f.qp.path != (driver.Path{Port: 2, LID: 4, ServiceLevel: 5}) {
		t.Errorf("got %+v, %v", f.qp.path, err)
	}
}

func TestChoosingAmongDevices(t *testing.T) {
	all := []DeviceInfo{
		{Name: "locked", NUMANode: -1}, {Name: "siw", IWARP: true, NUMANode: -1}, {Name: "rxe", NUMANode: -1},
		{Name: "unplugged"}, {Name: "card", NUMANode: 1}, {Name: "soft0", Software: true, NUMANode: -1},
	}
	fakes := map[string]*fakeDevice{
		"siw":       {vendor: driver.VendorSoftIWARP, ports: []driver.PortAttr{livePort}},
		"rxe":       {vendor: driver.VendorSoftRoCE, ports: []driver.PortAttr{livePort}},
		"unplugged": {ports: []driver.PortAttr{deadPort}},
		"card":      {ports: []driver.PortAttr{deadPort, livePort}},
		"soft0":     {ports: []driver.PortAttr{livePort}},
	}
	open := func(info DeviceInfo) (*Device, error) {
		f := fakes[info.Name]
		if f == nil {
			return nil, syscall.EACCES
		}
		f.open++
		return newDevice(info, f)
	}
	for want, f := range map[string]Filter{
		"rxe": {Name: "rxe"}, "card": {Port: 2}, "siw rxe soft0": {Port: 1}, "unplugged": {NUMANode: new(0)},
	} {
		var names []string
		for _, info := range succeed(f.choose(all, open)) {
			names = append(names, info.Name)
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%+v found %s, want %s", f, got, want)
		}
	}
	_, err := Filter{NUMANode: new(1), Port: 1}.choose(all, open)
	wantError(t, err, syscall.ENODEV, "card cannot be used (port 1 is down")

	for _, want := range []string{"card", "rxe", "siw", "soft0"} {
		d := succeed(openBest(all, open))
		if d.info.Name != want || d.Close() != nil {
			t.Errorf("the best is %v, want %s", d, want)
		}
		all = slices.DeleteFunc(all, func(info DeviceInfo) bool { return info.Name == want })
	}
	for name, f := range fakes {
		if f.open != 0 {
			t.Errorf("%s is still open", name)
		}
	}
}
