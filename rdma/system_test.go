package rdma

import (
	"errors"
	"testing"
)

func TestOtherSystemsAreUnsupported(t *testing.T) {
	defer func(actual string) { goos = actual }(goos)
	for _, goos = range []string{"darwin", "windows"} {
		for _, name := range []string{"", "soft0", "mlx5_0"} {
			if _, err := Open(name); !errors.Is(err, errors.ErrUnsupported) {
				t.Errorf("Open(%q) on %s: %v", name, goos, err)
			}
		}
	}
}
