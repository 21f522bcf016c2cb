//go:build card && linux && (amd64 || arm64) && !noverbs

package runtime_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

// pairOnCard runs test on two runtimes that share a simulated card.
func pairOnCard(t *testing.T, c simcard.Card, test func(card *simcard.Device, a, b rdmatest.End)) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{c}}, func(cards []*simcard.Device) {
		a, b := connect(t, only(runtime.Verbs), only(runtime.Verbs))
		test(cards[0], a, b)
	})
}

// wantSmallMessages has the card look at none of them until all are sent.
func wantSmallMessages(t *testing.T, card *simcard.Device, a, b rdmatest.End) {
	sizes := []int{1, 8, 28, 29, 90, 200}
	card.Stall()
	for i, n := range sizes {
		check(t, a.Conn.SendBytes(testenv.Context(t), testenv.Pattern(uint64(i), n)))
	}
	card.Up()
	for i, n := range sizes {
		wantMessage(t, b.Conn, testenv.Pattern(uint64(i), n))
	}
}

// wantScatteredRead posts as many reads of several regions as a connection can.
func wantScatteredRead(t *testing.T, card *simcard.Device, a, b rdmatest.End) {
	const regions, size = 1500, 8
	data := testenv.Pattern(1, regions*size)
	_, _, remote := share(t, b, a, data, mr.Read)
	local := region(t, a.Runtime, make([]byte, 2*len(data)))
	var dst []mr.LocalMemoryRegion
	for i := range regions {
		dst = append(dst, slice(t, local, 2*i*size, size))
	}
	card.Stall()
	read := a.Conn.ReadAsync(testenv.Context(t), remote, dst...)
	card.Up()
	_, err := read.Wait(testenv.Context(t))
	check(t, err)
	var got []byte
	for _, r := range dst {
		got = append(got, r.Bytes()...)
	}
	wantBytes(t, got, data)
}

// wantGathered writes from two regions, inline and not, and sends from two.
func wantGathered(t *testing.T, a, b rdmatest.End) {
	for _, half := range []int{4, 64 << 10} {
		data := testenv.Pattern(uint64(half), 2*half)
		first, second := region(t, a.Runtime, data[:half]), region(t, a.Runtime, data[half:])
		_, _, remote := share(t, b, a, make([]byte, len(data)), mr.Read|mr.Write)
		check(t, a.Conn.Write(testenv.Context(t), remote, first, second))
		back := region(t, a.Runtime, make([]byte, len(data)))
		check(t, a.Conn.Read(testenv.Context(t), remote, back))
		wantBytes(t, back.Bytes(), data)

		sent := inBackground(func() error { return a.Conn.Send(testenv.Context(t), first, second) })
		wantMessage(t, b.Conn, data)
		check(t, sent())
	}
}

func TestCardOfEachProviderCarriesTheRightBytes(t *testing.T) {
	for _, p := range simcard.Profiles {
		if p.Services&simcard.RC == 0 {
			continue
		}
		p.Node = simcard.ChannelAdapter // the card has no rdma_cm, so iWARP's run as RoCE
		t.Run(p.Name, func(t *testing.T) {
			pairOnCard(t, simcard.Card{Profile: p}, func(card *simcard.Device, a, b rdmatest.End) {
				wantSmallMessages(t, card, a, b)
				wantScatteredRead(t, card, a, b)
				wantGathered(t, a, b)
				_, _, remote := share(t, b, a, make([]byte, 200), mr.Read|mr.Write)
				back := region(t, a.Runtime, make([]byte, 200))
				for _, n := range []int{8, 33, 97, 200} {
					data := testenv.Pattern(uint64(n), n)
					check(t, a.Conn.Write(testenv.Context(t), remote, region(t, a.Runtime, data)))
					check(t, a.Conn.Read(testenv.Context(t), remote, back))
					wantBytes(t, back.Bytes()[:n], data)
				}
			})
		})
	}
}
