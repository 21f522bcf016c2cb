//go:build card && linux && (amd64 || arm64) && !noverbs

package conn

import (
	"errors"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardThatFlapsInItsTrialIsTriedAgain(t *testing.T) {
	for step := range abilityCount {
		t.Run(step.String(), func(t *testing.T) {
			t.Parallel()
			simcard.Run(t, simcard.Machine{}, func(cards []*simcard.Device) { flapIn(t, cards[0], step) })
		})
	}
}

func flapIn(t *testing.T, card *simcard.Device, step Ability) {
	e := newEnv(t, time.Hour)
	at, err := e.choosePort(nil)
	check(t, err)
	trial, before := &at.device.trial, &Findings{Unfinished: errNotBegun}
	for a := range step {
		before.Passed[a] = true
	}
	trial.found.Store(before)

	card.Cut()
	e.try(at)
	if f := trial.found.Load(); f.Failed != before.Failed || !errors.Is(f.Unfinished, errUnanswered) || trial.next.IsZero() {
		t.Fatalf("it found %+v, and tries again at %v", f, trial.next)
	}
	card.Up()

	paths := len(card.Paths())
	trial.next = time.Now().Add(time.Hour)
	if e.try(at); len(card.Paths()) != paths {
		t.Fatal("it was tried again during the pause")
	}
	trial.next = time.Time{}
	trial.mu.Lock() // as while another connection repeats it
	e.try(at)
	trial.mu.Unlock()

	e.try(at)
	for a := range abilityCount {
		if f := trial.found.Load(); !f.Passed[a] {
			t.Errorf("%v did not pass: %+v", a, f)
		}
	}
}

func TestCardOfIWARPIsTrustedWithNothingOptional(t *testing.T) {
	wide := simcard.ERDMA
	wide.MaxSGE, wide.MaxReadSGE = 6, 6
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{Profile: wide}}}, func(cards []*simcard.Device) {
		d, err := newEnv(t, time.Hour).device(cards[0].Name)
		if check(t, err); !d.attr.Atomics {
			t.Fatal("the card claims no atomics")
		}
		if d.hasAtomics() || !d.lacks(inlineData) || d.sendWidth() != 1 || d.readWidth() != 1 || d.lacks(transfers) {
			t.Fatalf("atomics: %v; inline data: %v; SGEs: %d and %d", d.hasAtomics(), !d.lacks(inlineData), d.sendWidth(), d.readWidth())
		}
	})
}
