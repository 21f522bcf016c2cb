//go:build !linux

package engine

import (
	"errors"
	"os"
	"time"
)

func newGate() (*os.File, error) { return nil, errors.ErrUnsupported }

func setGate(uintptr, int, bool) error { return errors.ErrUnsupported }

func waitReadable(int, time.Duration) bool { return false }

func yieldThread() {}
