//go:build card && linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardHasNoWindowsUnderALibraryThatOverrunsBinds(t *testing.T) {
	simcard.Run(t, simcard.Machine{}, func(cards []*simcard.Device) {
		d, err := Open(cards[0].Name)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = d.Close() }()
		for _, want := range []bool{true, false} {
			if attr, err := d.Attr(); err != nil || attr.Windows != want {
				t.Fatalf("Windows is %v (%v), want %v", attr.Windows, err, want)
			}
			mlx5.since42 = 0
		}
	})
}
