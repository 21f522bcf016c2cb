//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

func TestLoadErrorsNameTheCure(t *testing.T) {
	var found, absent uintptr
	l := library{soname: "libc.so.6", variable: "VERBENA_TEST_LIBRARY", packages: "the package"}
	l.required, l.optional = []symbol{{"calloc", &found}}, []symbol{{"no_such_call", &absent}}
	if err := l.load(); err != nil || found == 0 || absent != 0 {
		t.Fatalf("got %v, with addresses %#x and %#x", err, found, absent)
	}
	expect := func(words ...string) {
		t.Helper()
		err := l.load()
		for _, word := range words {
			if !errors.Is(err, errors.ErrUnsupported) || !strings.Contains(err.Error(), word) {
				t.Errorf("got %v, want ErrUnsupported that mentions %q", err, word)
			}
		}
	}
	l.required = l.optional
	expect("libc.so.6 has no symbol no_such_call", "newer version of the package")
	t.Setenv(l.variable, filepath.Join(t.TempDir(), "missing.so"))
	expect("missing.so", "install the package", l.variable)
}

func TestTheLinkersTextTellsAShortage(t *testing.T) {
	for text, want := range map[string]error{
		"Too many open files": syscall.EMFILE, "Too many open files in system": syscall.ENFILE,
		"Cannot allocate memory": syscall.ENOMEM, "No such file or directory": nil,
	} {
		if got := linkerShortage(errors.New("x.so: cannot open shared object file: " + text)); !errors.Is(got, want) {
			t.Errorf("%q is %v", text, got)
		}
	}
}

func TestEveryWayOfFailingGivesAnErrno(t *testing.T) {
	for result, want := range map[uintptr]error{
		0: nil, 0xbad00000000: nil, 12: syscall.ENOMEM, 0xfffffff4: syscall.ENOMEM,
		0xffffffff: syscall.EAGAIN, 1<<64 - 1: syscall.EAGAIN,
	} {
		if got := outcome(result, syscall.EAGAIN); !errors.Is(got, want) {
			t.Errorf("%#x is %v, want %v", result, got, want)
		}
	}
}

func TestNUMANode(t *testing.T) {
	dir := t.TempDir()
	if got, err := numaNode(dir); err != nil || got != -1 {
		t.Errorf("with no file it is %d", got)
	}
	if err := os.Mkdir(filepath.Join(dir, "device"), 0o700); err != nil {
		t.Fatal(err)
	}
	for text, want := range map[string]int{"0\n": 0, "12\n": 12, "-1\n": -1, "": -1} {
		if err := os.WriteFile(filepath.Join(dir, "device", "numa_node"), []byte(text), 0o600); err != nil {
			t.Fatal(err)
		}
		if got, err := numaNode(dir); err != nil || got != want {
			t.Errorf("%q is %d", text, got)
		}
	}
}
