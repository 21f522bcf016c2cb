package simcard

import (
	"context"
	"crypto/sha256"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
)

//go:embed c
var sources embed.FS

const dirVariable = "SIMCARD_DIR"

// Install writes the machine into dir, which must be empty and outlast the programs
// that use it. It returns what to add to their environment; each then has cards of
// its own. That also points the test suites at the first card and the last.
func (m Machine) Install(ctx context.Context, dir string) (env []string, err error) {
	cards := m.cards()
	for _, c := range cards {
		if err := c.check(); err != nil {
			return nil, err
		}
	}
	library, err := build(ctx)
	if err != nil {
		return nil, err
	}
	return []string{
			dirVariable + "=" + dir, "SYSFS_PATH=" + sysfsOf(dir),
			// Verbena looks its functions up in one library, which passes over what is preloaded.
			"LD_PRELOAD=" + library, "VERBENA_LIBIBVERBS=" + library,
			"VERBENA_TEST_DEVICE=" + cards[0].Name, "VERBENA_TEST_PEER_DEVICE=" + cards[len(cards)-1].Name,
		}, errors.Join(
			writeSysfs(sysfsOf(dir), cards),
			os.WriteFile(filepath.Join(dir, "settings"), []byte(m.settings(cards)), 0o644),
			os.WriteFile(filepath.Join(dir, "journal"), nil, 0o644),
		)
}

var (
	compileFlags = strings.Fields("-O2 -g -Wall -Wextra -D_GNU_SOURCE -fno-strict-aliasing -fvisibility=hidden -fPIC -shared -pthread")
	linkFlags    = strings.Fields("-Wl,--no-as-needed -libverbs")
)

// build compiles the library, unless the user's cache has it, and returns its path.
func build(ctx context.Context) (string, error) {
	names, _ := fs.Glob(sources, "c/*") // the pattern is valid
	sum := sha256.New()
	fmt.Fprintln(sum, compileFlags, linkFlags)
	for _, name := range names {
		text, _ := sources.ReadFile(name) // it was just listed
		fmt.Fprintf(sum, "%s %q\n", name, text)
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "verbena")
	library := filepath.Join(cache, fmt.Sprintf("simcard-%x.so", sum.Sum(nil)[:8]))
	if _, err := os.Stat(library); err == nil {
		return library, nil
	}
	if err := os.MkdirAll(cache, 0o700); err != nil {
		return "", err
	}
	work, err := os.MkdirTemp(cache, "build")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(work) }()
	if err := os.CopyFS(work, sources); err != nil {
		return "", err
	}
	units, _ := fs.Glob(sources, "c/*.c")
	cc := exec.CommandContext(ctx, "cc", slices.Concat(compileFlags, []string{"-o", "simcard.so"}, units, linkFlags)...)
	cc.Dir = work
	if out, err := cc.CombinedOutput(); err != nil {
		return "", fmt.Errorf("the simulated card does not compile (%w); install gcc, libibverbs-dev and ibverbs-providers\n%s", err, out)
	}
	return library, os.Rename(filepath.Join(work, "simcard.so"), library) // whole, for a process that looks meanwhile
}
