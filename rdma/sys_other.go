//go:build !linux

package rdma

import (
	"errors"
	"os"
)

func duplicate(int) (*os.File, error) { return nil, errors.ErrUnsupported }

func lockedMemoryLimit() (limit uint64, limited bool) { return 0, false }
