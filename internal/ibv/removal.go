//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"time"
)

// When a card is unplugged, or its driver unbound, the kernel goes through these
// steps (Linux: core/uverbs_main.c and core/device.c):
//
//  1. The card leaves /sys/class/infiniband_verbs.
//  2. Every command gives EIO.
//  3. The objects of each process in turn are destroyed. Until then the card may work on.
//  4. The card leaves /sys/class/infiniband.
//
// So EIO does not yet mean that memory is safe, nor does the fatal event, which
// older kernels raise ahead of step 3. Firmware can also answer EIO, without step 1.

// presence follows an open device through those steps.
type presence struct {
	node, card sysfsEntry

	waiting sync.Mutex // one goroutine watches for all
	gone    bool
}

// presences holds that of each open device, by the address of its context.
var presences sync.Map

func (d *device) watchPresence() {
	c := d.c.device
	d.presence.node, d.presence.card = findEntry(cString(c.devPath[:])), findEntry(cString(c.ibdevPath[:]))
	presences.Store(d.addr, &d.presence)
}

// Removed reports whether the kernel has begun to remove the device.
func (d *device) Removed() bool { return !d.presence.node.listed() }

// awaitRemoval reports whether err says that the device is being removed, and if
// so first waits until it can touch no memory.
func (p *presence) awaitRemoval(err error) bool {
	const longestPause = 100 * time.Millisecond
	if !errors.Is(err, syscall.EIO) {
		return false
	}
	p.waiting.Lock()
	defer p.waiting.Unlock()
	if !p.gone && p.node.listed() {
		return false
	}
	for pause := time.Millisecond; !p.gone && p.card.listed(); pause = min(2*pause, longestPause) {
		time.Sleep(pause)
	}
	p.gone = true
	return true
}

// sysfsEntry is known by its inode, since a card can be renamed, and one that
// comes back takes its old name. Where sysfs is hidden, it is never listed.
type sysfsEntry struct {
	path string
	info fs.FileInfo
}

func findEntry(path string) sysfsEntry {
	info, _ := os.Stat(path)
	return sysfsEntry{path, info}
}

func (e sysfsEntry) listed() bool {
	if e.info == nil {
		return false
	}
	class := filepath.Dir(e.path)
	entries, err := os.ReadDir(class)
	return e.isAt(e.path) || IsShortage(err) ||
		slices.ContainsFunc(entries, func(other fs.DirEntry) bool { return e.isAt(filepath.Join(class, other.Name())) })
}

func (e sysfsEntry) isAt(path string) bool {
	info, err := os.Stat(path)
	return err == nil && os.SameFile(info, e.info)
}

// destroy calls the destructor of an object, whose first field is its context. On
// a device that is being removed it waits for that, and then succeeds.
func destroy(fn, object uintptr) error {
	context := *at[uintptr](object)
	err := callDestructor(fn, object, false)
	if err == nil {
		return nil
	}
	found, _ := presences.Load(context)
	if p, ok := found.(*presence); !ok || !p.awaitRemoval(err) {
		return err
	}
	if err = callDestructor(fn, object, true); errors.Is(err, syscall.EIO) {
		return nil // only a library without the switch, which keeps its own memory
	}
	return err
}

// switching guards verbs.forgiveEIO, the switch behind RDMAV_ALLOW_DISASSOC_DESTROY.
// While it is on, a destructor takes EIO for success and frees the provider's memory.
// Left on, it would hide the EIO, and free queues that the card still writes to.
var switching sync.RWMutex

func callDestructor(fn, object uintptr, forgive bool) error {
	on := at[bool](verbs.forgiveEIO)
	switching.RLock()
	if on == nil || *on == forgive {
		defer switching.RUnlock()
		return outcome(tryPooled(fn, object))
	}
	switching.RUnlock()

	switching.Lock()
	defer switching.Unlock()
	*on = forgive
	defer func() { *on = !forgive }()
	return outcome(tryPooled(fn, object))
}
