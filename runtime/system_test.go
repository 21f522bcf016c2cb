package runtime

import (
	"errors"
	"testing"
)

func TestOtherSystemsAreUnsupported(t *testing.T) {
	defer func(actual string) { goos = actual }(goos)
	for _, goos = range []string{"darwin", "windows"} {
		if _, err := New(Config{}); !errors.Is(err, errors.ErrUnsupported) {
			t.Errorf("New on %s: %v", goos, err)
		}
	}
}
