//go:build card && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/ebitengine/purego"

	"github.com/verbena-rdma/verbena/internal/simcard"
	"github.com/verbena-rdma/verbena/rdma"
)

// onCards runs test with the suite's helpers pointed at the machine's first and last card.
func onCards(t *testing.T, m simcard.Machine, test func(cards []*simcard.Device)) {
	t.Helper()
	simcard.Run(t, m, func(cards []*simcard.Device) {
		deviceName, peerName = cards[0].Name, cards[len(cards)-1].Name
		test(cards)
	})
}

// mallocated is what the C heap has handed out, and not got back.
func mallocated() int {
	type mallinfo2 struct{ _, _, _, _, Mapped, _, _, InUse, _, _ uint64 }
	var read func() mallinfo2
	purego.RegisterLibFunc(&read, purego.RTLD_DEFAULT, "mallinfo2")
	info := read()
	return int(info.Mapped + info.InUse)
}

func TestCardUnpluggedLetsEverythingClose(t *testing.T) {
	onCards(t, simcard.Machine{Cards: make([]simcard.Card, 5)}, func(cards []*simcard.Device) {
		var before [2]int
		var inC int
		for i, card := range cards {
			deviceName, peerName = card.Name, card.Name
			objects := everything(t)
			e := openEnd(t, card.Name)
			objects = append(objects, e.dev, e.pd, e.ch, e.cq, e.mr, own(e.dev.NewCQ(rdma.CQConfig{Depth: 1 << 15}))(t))
			card.Unplug()
			refused(t, errorOf(e.dev.NewPD()), syscall.EIO, "unplugged")
			rand.Shuffle(len(objects), func(i, j int) { objects[i], objects[j] = objects[j], objects[i] })
			for _, object := range objects {
				ok(t, object.Close())
			}
			if i == 0 {
				before, inC = held(t), mallocated()
			}
		}
		equal(t, "what the process holds", held(t), before)
		if grown := mallocated() - inC; grown > 1<<20 {
			t.Fatalf("the C heap grew by %d bytes", grown)
		}
	})
}

func TestCardThatIsBeingUnpluggedKeepsItsMemory(t *testing.T) {
	for name, stop := range map[string]func(e *end) error{
		"region":          func(e *end) error { return e.mr.Close() },
		"reregistration":  func(e *end) error { return e.mr.Reregister(nil, 0) },
		"queue pair":      func(e *end) error { return e.qp.Close() },
		"failure":         func(e *end) error { _ = e.qp.Fail(); return nil },
		"with the switch": func(e *end) error { return e.qp.Close() },
	} {
		t.Run(name, func(t *testing.T) {
			if name == "with the switch" {
				t.Setenv("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
			}
			onCards(t, simcard.Machine{Cards: make([]simcard.Card, 2)}, func(cards []*simcard.Device) {
				a, b := pair(t, rdma.QPConfig{})
				write := b.access(rdma.OpWrite, 0, a.sges(0, 8))
				cards[1].BeginUnplug()
				renamed := filepath.Join(filepath.Dir(cards[1].Sysfs()), "renamed")
				ok(t, os.Rename(cards[1].Sysfs(), renamed))
				stopped := make(chan error, 1)
				go func() { stopped <- stop(b) }()
				time.Sleep(quietTime)
				a.do(write)
				early := len(stopped)
				ok(t, os.Rename(renamed, cards[1].Sysfs()))
				cards[1].Unplug()
				ok(t, <-stopped)
				equal(t, "the calls that returned while the card could write", early, 0)
			})
		})
	}
}

func TestCardThatRefusesIsNotTakenForGone(t *testing.T) {
	onCards(t, simcard.Machine{}, func(cards []*simcard.Device) {
		a, b := pair(t, rdma.QPConfig{})
		cards[0].Refuse(true)
		refused(t, b.mr.Close(), syscall.EIO)
		refused(t, b.qp.Close(), syscall.EIO)
		a.do(b.access(rdma.OpWrite, 0, a.sges(0, 8)))
		cards[0].Refuse(false)
		ok(t, errors.Join(b.mr.Close(), b.qp.Close()))
	})
}

func TestCardUnpluggedEndsAWait(t *testing.T) {
	for name, mute := range map[string]bool{"Linux 6.4": false, "Linux 5.7": true} {
		t.Run(name, func(t *testing.T) {
			onCards(t, simcard.Machine{MuteChannels: mute}, func(cards []*simcard.Device) {
				e := openEnd(t, deviceName)
				time.AfterFunc(quietTime, cards[0].Unplug)
				refused(t, errorOf(e.ch.Wait(within(t, patience))), syscall.EIO, "unplugged")
				refused(t, errorOf(e.ch.Drain()), syscall.EIO, "unplugged")
				e.event(rdma.EventDeviceFatal)
			})
		})
	}
}
