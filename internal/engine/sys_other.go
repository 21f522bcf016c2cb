//go:build !linux

package engine

import "errors"

func duplicate(int) (int, error) { return 0, errors.ErrUnsupported }

func yieldThread() {}
