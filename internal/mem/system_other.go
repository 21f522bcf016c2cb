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
func returnToSystem([]byte) bool    { return false }
func splitHugePage([]byte)          {}
func lockLimit() int                { return unlimited }
func pinnedByProcess() int          { return 0 }
func availableMemory() int64        { return maxLimit }
func pinnableMemory() int64         { return maxLimit }
