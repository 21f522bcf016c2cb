//go:build !linux

package mem

import (
	"errors"
	"fmt"
)

var errNotLinux = fmt.Errorf("mr: memory regions need Linux: %w", errors.ErrUnsupported)

func reserve(int) ([]byte, error)   { return nil, errNotLinux }
func writable([]byte) (bool, error) { return false, errNotLinux }
func adviseHugePages([]byte, int)   {}
func discard(mapping []byte)        { clear(mapping) }
func availableMemory() int64        { return maxLimit }
func pinnableMemory() int64         { return maxLimit }
