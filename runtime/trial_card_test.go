//go:build card && linux && (amd64 || arm64) && !noverbs

package runtime_test

import (
	"context"
	"errors"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/runtime"
)

// altered is a card that calls itself a Pensando, whose provider is trusted.
func altered(change func(*simcard.Profile)) simcard.Card {
	p := simcard.Ionic
	change(&p)
	return simcard.Card{Profile: p}
}

func TestCardKeepsWindowsIfOnlyTheirAtomicsFail(t *testing.T) {
	pairOnCard(t, simcard.Card{BrokenWindowAtomics: true}, func(card *simcard.Device, a, b rdmatest.End) {
		before := card.Counts().Binds
		_, _, word := share(t, b, a, make([]byte, 8), mr.Read|mr.Atomic)
		for want := range uint64(2) {
			if got, err := a.Conn.FetchAdd(testenv.Context(t), word, 1); got != want || err != nil {
				t.Fatalf("the word held %d (%v), want %d", got, err, want)
			}
		}
		_, _, remote := share(t, b, a, make([]byte, 8), mr.Read|mr.Write)
		check(t, a.Conn.Write(testenv.Context(t), remote, region(t, a.Runtime, []byte("8 bytes."))))
		if binds := card.Counts().Binds - before; binds != 1 {
			t.Fatalf("%d of the leases are windows, want the one without atomics", binds)
		}
	})
}

func TestCardWithAtomicsInTheOtherByteOrderHasNone(t *testing.T) {
	pairOnCard(t, simcard.Card{Profile: simcard.BnxtRE, SwappedAtomics: true}, func(_ *simcard.Device, a, b rdmatest.End) {
		_, err := b.Conn.Lend(testenv.Context(t), region(t, b.Runtime, make([]byte, 8)), mr.Atomic, 0)
		wantError(t, err, errors.ErrUnsupported)
		_, _, word := share(t, b, a, make([]byte, 8), mr.Read|mr.Atomic)
		_, err = a.Conn.FetchAdd(testenv.Context(t), word, 1)
		wantError(t, err, errors.ErrUnsupported)
		wantUsable(t, a, b)
	})
}

func TestCardIsNotBelievedAboutInlineDataOrScatter(t *testing.T) {
	liar := altered(func(p *simcard.Profile) { p.IgnoresInline, p.DropsReadSGEs = true, true })
	pairOnCard(t, liar, func(card *simcard.Device, a, b rdmatest.End) {
		wantSmallMessages(t, card, a, b)
		wantScatteredRead(t, card, a, b)
	})
}

func TestCardIsNotBelievedAboutGathering(t *testing.T) {
	pairOnCard(t, altered(func(p *simcard.Profile) { p.RepeatsFirstSGE = true }), func(card *simcard.Device, a, b rdmatest.End) {
		wantGathered(t, a, b)
		wantScatteredRead(t, card, a, b)
	})
}

func TestCardGetsNoPartAboveItsLargestMessage(t *testing.T) {
	pairOnCard(t, altered(func(p *simcard.Profile) { p.MaxMessage = 1 << 20 }), func(_ *simcard.Device, a, b rdmatest.End) {
		data := testenv.Pattern(1, 2<<20+1)
		sent := inBackground(func() error { return a.Conn.SendBytes(testenv.Context(t), data) })
		wantMessage(t, b.Conn, data)
		check(t, sent())
	})
}

func TestCardThatCannotKeepThePromisesIsRefused(t *testing.T) {
	reasons := map[string]func(*simcard.Profile){
		"queue pairs (read: ":    func(p *simcard.Profile) { p.Opcodes &^= simcard.Read },
		"0 reads in flight":      func(p *simcard.Profile) { p.MaxReads = 0 },
		"64 requests in a queue": func(p *simcard.Profile) { p.MaxDepth = 64 },
		"65536 bytes in a":       func(p *simcard.Profile) { p.MaxMessage = 64 << 10 },
		"200 entries in a":       func(p *simcard.Profile) { p.MaxCQDepth = 200 },
	}
	for reason, change := range reasons {
		t.Run(reason[:9], func(t *testing.T) {
			machine := simcard.Machine{Cards: []simcard.Card{altered(change), {Profile: simcard.HNS}}}
			simcard.Run(t, machine, func(cards []*simcard.Device) {
				named := runtime.Config{Transports: []runtime.Transport{runtime.Verbs, runtime.TCP}, Device: cards[0].Name}
				a, b := connect(t, named, named)
				testenv.WantText(t, a.Conn.Info().Fallback, cards[0].Name, reason)
				wantUsable(t, a, b)
				if a, _ = connect(t, only(runtime.Verbs), only(runtime.Verbs)); a.Conn.Info().Device != cards[1].Name {
					t.Fatalf("it chose %s", a.Conn.Info().Device)
				}
			})
		})
	}
}

func TestCardIsTriedOnceAndNeverPastTheDeadline(t *testing.T) {
	simcard.Run(t, simcard.Machine{}, func(cards []*simcard.Device) {
		card, rt := cards[0], newRuntime(t, only(runtime.Verbs))
		addr := listen(t, rt).Addr().String()
		card.Stall()
		ctx, cancel := context.WithCancel(testenv.Context(t))
		dialed := inBackground(func() error { _, err := rt.Dial(ctx, addr); return err })
		testenv.Eventually(t, "the trial begins", func() bool { return len(card.Paths()) > 0 })
		cancel()
		wantError(t, dialed(), context.Canceled)
		card.Up()

		_, err := rt.Dial(testenv.Context(t), addr)
		check(t, err)
		writes := card.Counts().Writes
		_, err = rt.Dial(testenv.Context(t), addr)
		if check(t, err); card.Counts().Writes != writes {
			t.Fatal("the card was tried again")
		}
	})
}
