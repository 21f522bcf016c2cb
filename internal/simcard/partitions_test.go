//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardHoldsAFullTableOfPartitions(t *testing.T) {
	keys := append(make([]uint16, 127), 0x8001)
	simcard.Run(t, machine(simcard.Card{PKeys: keys}), func(c cards) {
		a, b := unconnected(t, c[0], c[0])
		a.attr.PKeyIndex, b.attr.PKeyIndex = 127, 127
		connect(a, b)
		gives(t, "a write", a.try(a.on(b, driver.OpWrite, 8)), nil)
		equal(t, "its status", a.next().Status, driver.Success)
	})
}

func TestCardRefusesALargerTableOfPartitions(t *testing.T) {
	_, err := machine(simcard.Card{PKeys: make([]uint16, 129)}).Install(t.Context(), t.TempDir())
	if err == nil || !strings.Contains(err.Error(), "129 partition keys") {
		t.Fatalf("it gave %v", err)
	}
}
