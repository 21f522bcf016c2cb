package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"strings"
)

// usageError is a mistake in the command line.
type usageError string

func (e usageError) Error() string { return string(e) }

func usagef(format string, args ...any) error { return usageError(fmt.Sprintf(format, args...)) }

// parseFlags takes flags before, between and after at most maxOperands operands,
// and returns those. For -h it prints help and returns flag.ErrHelp.
func parseFlags(fs *flag.FlagSet, args []string, maxOperands int, help string, out io.Writer) (operands []string, err error) {
	fs.SetOutput(io.Discard)
	for ; ; args = fs.Args()[1:] {
		switch err := fs.Parse(args); {
		case errors.Is(err, flag.ErrHelp):
			fmt.Fprint(out, help)
			return nil, err
		case err != nil:
			return nil, usageError(err.Error())
		case fs.NArg() == 0:
			return operands, nil
		case len(operands) == maxOperands:
			return nil, usagef("unexpected argument %q", fs.Arg(0))
		}
		operands = append(operands, fs.Arg(0))
	}
}

// splitShortFlags reads getopt's spellings, so that -ecn100 is -e -c -n 100.
func splitShortFlags(fs *flag.FlagSet, args []string) (split []string) {
	for _, arg := range args {
		for len(arg) > 2 && arg[0] == '-' {
			name, _, _ := strings.Cut(arg[1:], "=")
			first := fs.Lookup(arg[1:2])
			if first == nil || fs.Lookup(name) != nil {
				break
			}
			split = append(split, arg[:2])
			if _, isSwitch := first.Value.(interface{ IsBoolFlag() bool }); !isSwitch {
				arg = arg[2:]
				break
			}
			arg = "-" + arg[2:]
		}
		split = append(split, arg)
	}
	return split
}
