//go:build !linux

package main

import (
	"context"
	"errors"
	"os/exec"
)

func command(ctx context.Context, args []string) *exec.Cmd {
	return exec.CommandContext(ctx, args[0], args[1:]...)
}

func raiseLoopback()        { check(errors.ErrUnsupported) }
func raiseDescriptorLimit() {}
func descriptorLimit() int  { return 0 }

func bytesInCore(_, _ uintptr) (int64, error) { return 0, errors.ErrUnsupported }
