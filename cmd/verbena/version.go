package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"runtime"
	"runtime/debug"
)

const versionHelp = `Usage: verbena version

Prints the version of Verbena that this program was built from, and Go's.
`

func runVersion(_ context.Context, args []string, out io.Writer) error {
	if _, err := parseFlags(new(flag.FlagSet), args, 0, versionHelp, out); err != nil {
		return err
	}
	version := "(unknown)"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		version = info.Main.Version
	}
	fmt.Fprintf(out, "verbena %s %s %s/%s\n", version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
	return nil
}
