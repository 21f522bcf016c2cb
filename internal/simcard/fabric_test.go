//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestCardReachesOnlyWhatItsPathLeadsTo(t *testing.T) {
	type card = simcard.Card
	global := func(a *driver.QPAttr) { a.Path.Global = true }
	second := func(a *driver.QPAttr) { a.PKeyIndex = 1 }
	limited, roce := card{PKeys: []uint16{0x7fff, 0x8001}}, card{Link: simcard.Ethernet}
	pod := card{Link: simcard.Ethernet, ForeignAddrs: []netip.Addr{netip.MustParseAddr("192.0.2.9")}}
	for name, test := range map[string]struct {
		near, far card
		change    func(*driver.QPAttr) // at both ends
		arrives   bool
	}{
		"one subnet":             {arrives: true},
		"another fabric":         {far: card{Fabric: 1}, change: global},
		"another link layer":     {far: roce, change: global},
		"another subnet":         {far: card{Subnet: 1}},
		"another subnet, global": {far: card{Subnet: 1}, change: global, arrives: true},
		"too few hops":           {far: card{Subnet: 1}, change: func(a *driver.QPAttr) { a.Path.Global, a.Path.HopLimit = true, 1 }},
		"a demanded header":      {far: card{NeedsGRH: true}, change: global, arrives: true},
		"two limited members":    {near: limited, far: limited},
		"one full member":        {near: limited, arrives: true},
		"the second partition":   {near: limited, far: limited, change: second, arrives: true},
		"two partitions":         {near: limited, far: card{PKeys: []uint16{0xffff, 0x8002}}, change: second},
		"RoCE":                   {near: roce, far: roce, arrives: true},
		"RoCE v1 across subnets": {near: roce, far: card{Link: simcard.Ethernet, Subnet: 1}},
		"RoCE v2 across subnets": {near: roce, far: card{Link: simcard.Ethernet, Subnet: 1}, change: func(a *driver.QPAttr) { a.Path.GIDIndex = 1 }, arrives: true},
		"a foreign GID":          {near: pod, far: roce},
	} {
		t.Run(name, func(t *testing.T) {
			simcard.Run(t, machine(test.near, test.far), func(c cards) {
				a, b := unconnected(t, c[0], c[1])
				if test.change != nil {
					test.change(&a.attr)
					test.change(&b.attr)
				}
				connect(a, b)
				want := map[bool]driver.Status{true: driver.Success, false: driver.RetriesExceeded}[test.arrives]
				a.ends("a write", a.on(b, driver.OpWrite, 8), want)
			})
		})
	}
}

func TestCardRefusesAPathWithoutTheHeaderThatItDemands(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{NeedsGRH: true}, simcard.Card{Link: simcard.Ethernet}), func(c cards) {
		for _, card := range c {
			a, _ := unconnected(t, card, card)
			a.attr.Path.Global = false
			check(a.move(driver.StateInit, toInit))
			gives(t, "a queue pair", a.move(driver.StateRTR, toRTR), syscall.EINVAL)
			gives(t, "an address handle", errorOf(a.pd.NewAH(a.attr.Path)), syscall.EINVAL)
		}
	})
}

func TestCardGoesDownAndReturns(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{}, simcard.Card{}), func(c cards) {
		a, b := unconnected(t, c[0], c[1])
		a.attr.Timeout = 0 // for ever
		connect(a, b)
		hasty, _ := pair(t, c[1], c[1])
		c[1].Down()
		equal(t, "the event", b.event(), driver.EventPortError)
		equal(t, "the port", must(b.dev.Port(1)).State, driver.PortState(rdma.PortDown))
		hasty.ends("a write with few retries", hasty.on(b, driver.OpWrite, 8), driver.RetriesExceeded)
		check(a.try(a.on(b, driver.OpWrite, 8)))
		a.quiet()
		c[1].Up()
		equal(t, "the event", b.event(), driver.EventPortActive)
		equal(t, "a write with retries left", a.next().Status, driver.Success)
		gives(t, "the other card's events", errorOf(a.dev.NextEvent()), syscall.EAGAIN)
	})
}

func TestCardStallsOrIsCutSilently(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{}, simcard.Card{}), func(c cards) {
		a, b := pair(t, c[0], c[1])
		c[1].Stall()
		check(a.try(a.on(b, driver.OpWrite, 8)))
		a.quiet() // for far longer than its retries
		c[1].Up()
		equal(t, "a stalled write", a.next().Status, driver.Success)
		c[1].Cut()
		a.ends("a write to a cut link", a.on(b, driver.OpWrite, 8), driver.RetriesExceeded)
		equal(t, "the port", must(b.dev.Port(1)).State, driver.PortActive)
		gives(t, "its events", errorOf(b.dev.NextEvent()), syscall.EAGAIN)
	})
}

func TestCardKeepsItsPace(t *testing.T) {
	simcard.Run(t, machine(simcard.Card{BytesPerSecond: 100_000}), func(c cards) {
		a, b := pair(t, c[0], c[0])
		start := time.Now()
		for range 4 {
			a.ends("a write", a.on(b, driver.OpWrite, 1000), driver.Success)
		}
		equal(t, "each waited for the one before", time.Since(start) >= 30*time.Millisecond, true)
	})
}
