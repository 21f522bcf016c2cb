//go:build card && linux && (amd64 || arm64) && !noverbs

package runtime_test

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdmatest"
)

func TestCardsOnDifferentLinkLayersSaySo(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{}, {Link: simcard.Ethernet}}}, func(cards []*simcard.Device) {
		for i := range cards {
			a, b := connect(t, verbsOn(cards[i].Name), verbsOn(cards[1-i].Name))
			wantUsable(t, a, b)
			for _, end := range []rdmatest.End{a, b} {
				wantText(t, end.Conn.Info().Fallback, "the link layers differ")
				wantText(t, end.Conn.Info().Fallback, "Config.Device")
			}
		}
	})
}
