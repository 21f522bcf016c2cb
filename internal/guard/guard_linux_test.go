package guard

import (
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"golang.org/x/sys/unix"
)

func TestFaultsAreCaught(t *testing.T) {
	page := os.Getpagesize()
	f, err := os.Create(filepath.Join(t.TempDir(), "file"))
	if err != nil || f.Truncate(int64(page)) != nil {
		t.Fatal("no file:", err)
	}
	defer f.Close()
	short, err := unix.Mmap(int(f.Fd()), 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = unix.Munmap(short) }()

	whole := make([]byte, 2*page)
	if !Copy(short[:page], whole) || !Copy(whole, short[:page]) || !Reaches(short[:page]) || !Reaches(nil) {
		t.Error("memory that is there was reported gone")
	}
	if Copy(short, whole) || Copy(whole, short) || Reaches(short[:page+1]) {
		t.Error("memory that has gone was reported there")
	}
	if Clear(short); debug.SetPanicOnFault(false) {
		t.Error("the goroutine's setting was left changed")
	}
}

func TestOtherPanicsPass(t *testing.T) {
	defer func() {
		if p := recover(); p != "other" {
			t.Errorf("recovered %v", p)
		}
	}()
	func() {
		defer Catch(debug.SetPanicOnFault(true))
		panic("other")
	}()
}

func BenchmarkCopy(b *testing.B) {
	dst, src := make([]byte, 64), make([]byte, 64)
	b.Run("plain", func(b *testing.B) {
		for b.Loop() {
			copy(dst, src)
		}
	})
	b.Run("guarded", func(b *testing.B) {
		for b.Loop() {
			Copy(dst, src)
		}
	})
}
