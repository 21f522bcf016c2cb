//go:build card && linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardNodeIsFoundByItsNumbers(t *testing.T) {
	simcard.Run(t, simcard.Machine{Cards: []simcard.Card{{}, {Forbidden: true}}}, func([]*simcard.Device) {
		if err := Load(); err != nil {
			t.Fatal(err)
		}
		for numbers, want := range map[string]error{"231:192": nil, "231:193": syscall.EPERM, "231:199": syscall.ENOENT, "": syscall.ENOENT} {
			var c cDevice
			dir := t.TempDir()
			copy(c.devName[:], "uverbs7")
			copy(c.devPath[:], dir)
			if err := os.WriteFile(filepath.Join(dir, "dev"), []byte(numbers+"\n"), 0o600); err != nil {
				t.Fatal(err)
			}
			if err := checkNode(&c); !errors.Is(err, want) {
				t.Errorf("for %q got %v, want %v", numbers, err, want)
			}
		}
	})
}
