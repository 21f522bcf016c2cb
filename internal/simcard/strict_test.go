//go:build card && linux && (amd64 || arm64) && !noverbs

package simcard_test

import (
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardChecksEachChangeOfState(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, _ := unconnected(t, c[0], c[0])
		gives(t, "skipping a state", a.move(driver.StateRTR, toRTR), syscall.EINVAL)
		for i, mask := range []driver.AttrMask{toInit, toRTR, toRTS} {
			to := driver.StateInit + driver.QPState(i)
			for bit := driver.AttrState << 1; bit <= driver.AttrDestQPN; bit <<= 1 {
				if mask&bit != 0 {
					gives(t, fmt.Sprintf("state %d without %#x", to, bit), a.move(to, mask&^bit), syscall.EINVAL)
				}
			}
			gives(t, "an attribute too many", a.move(to, mask|driver.AttrQKey), syscall.EINVAL)
			good := a.attr
			a.attr.PKeyIndex, a.attr.MaxReadsServed, a.attr.MaxReadsIssued = 1, 17, 17
			gives(t, "a value out of range", a.move(to, mask), syscall.EINVAL)
			a.attr = good
			check(a.move(to, mask))
		}
	})
}

func TestCardLimitsReadsInFlight(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		for issued, want := range map[uint8]driver.Status{4: driver.Success, 5: driver.RemoteInvalidRequest} {
			a, b := unconnected(t, c[0], c[0])
			a.attr.MaxReadsIssued = issued
			connect(a, b)
			check(a.try(slices.Repeat([]driver.SendRequest{a.on(b, driver.OpRead, 8)}, 5)...))
			for range 4 {
				equal(t, "a read within the limit", a.next().Status, driver.Success)
			}
			equal(t, "the fifth read", a.next().Status, want)
		}
	})
}

func TestCardLetsAWritePassAReadUnlessFenced(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		for flags, want := range map[driver.SendFlags]string{0: "old", driver.Fence: "new"} {
			a, b := pair(t, c[0], c[0])
			copy(a.buf, "old")
			copy(b.buf, "new")
			write := a.on(b, driver.OpWrite, 3)
			write.Flags, write.RemoteAddr = write.Flags|flags, write.RemoteAddr+8
			check(a.try(a.on(b, driver.OpRead, 3), write))
			equal(t, "the first completion", a.next().Op, driver.DidRead)
			equal(t, "the second", a.next().Op, driver.DidWrite)
			equal(t, "what was written", string(b.buf[8:11]), want)
		}
	})
}

func TestCardReadsABufferLate(t *testing.T) {
	const latency = 30 * time.Millisecond
	simcard.Run(t, simcard.Machine{Latency: latency}, func(c cards) {
		a, b := pair(t, c[0], c[0])
		start := time.Now()
		a.ends("a write", a.on(b, driver.OpWrite, 3), driver.Success)
		equal(t, "it waited out the latency", time.Since(start) >= latency, true)
		equal(t, "what an inline write carries", carried(c[0], a, b, driver.Inline), "old")
		equal(t, "what another carries", carried(c[0], a, b, 0), "new")
	})
}

// carried changes a write's buffer after the post, and returns what arrives.
func carried(card *simcard.Device, a, b *end, flags driver.SendFlags) string {
	write := a.on(b, driver.OpWrite, 3)
	write.Flags |= flags
	copy(a.buf, "old")
	card.Stall()
	check(a.try(write))
	copy(a.buf, "new")
	card.Up()
	equal(a.t, "the write", a.next().Status, driver.Success)
	return string(b.buf[:3])
}

func TestCardLosesAQueueThatOverruns(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, b := open(t, c[0]), open(t, c[0])
		a.cq = must(a.dev.NewCQ(3, nil))
		a.qp, b.qp = must(a.newQP(driver.RC, 0)), must(b.newQP(driver.RC, 0))
		a.aimAt(b)
		b.aimAt(a)
		connect(a, b)
		check(a.try(slices.Repeat([]driver.SendRequest{a.on(b, driver.OpWrite, 8)}, 5)...))
		equal(t, "the first event", a.event(), driver.EventCQError)
		equal(t, "the second", a.event(), driver.EventQPFatal)
		equal(t, "the completions", must(a.cq.Poll(make([]driver.Completion, 8))), 4)
	})
}

func TestCardHoldsToTheLockedMemoryLimit(t *testing.T) {
	simcard.Run(t, simcard.Machine{LockedMemory: 64 << 10}, func(c cards) {
		e, buf := open(t, c[0]), page(6)
		before := c[0].Counts().Pinned
		first := must(e.pd.Register(buf, 0))
		gives(t, "the same pages again", errorOf(e.pd.Register(buf, 0)), syscall.ENOMEM)
		gives(t, "a queue", errorOf(e.dev.NewCQ(511, nil)), syscall.ENOMEM)
		check(first.Close())
		equal(t, "the pinned bytes", c[0].Counts().Pinned, before)
		must(e.dev.NewCQ(511, nil))
	})
}

func TestCardChecksWhatItPins(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		e, buf := open(t, c[0]), page(1)
		gives(t, "remote write alone", errorOf(e.pd.Register(buf, driver.RemoteWrite)), syscall.EINVAL)
		check(syscall.Mprotect(buf, syscall.PROT_READ))
		gives(t, "read-only memory", errorOf(e.pd.Register(buf, driver.LocalWrite)), syscall.EFAULT)
		must(e.pd.Register(buf, driver.RemoteRead))
		gives(t, "closing a domain in use", e.pd.Close(), syscall.EBUSY)
	})
}

func TestCardReusesKeys(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, b := pair(t, c[0], c[0])
		stale := a.on(b, driver.OpWrite, 8)
		for i := 1; i <= 256; i++ {
			check(b.mr.Close())
			b.mr = must(b.pd.Register(b.buf, everyone))
			equal(t, fmt.Sprint("the old key is back at registration ", i), b.mr.RemoteKey() == stale.RemoteKey, i == 256)
		}
		a.ends("the old key, back again", stale, driver.Success)
		check(b.mr.Close())
		b.mr = must(b.pd.Register(b.buf, everyone))
		a.ends("the old key, with its index taken", stale, driver.RemoteAccessError)
	})
}

func TestCardLeavesAWindowBoundWhenItsRegionGoes(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, b := pair(t, c[0], c[0])
		window, region := must(b.pd.NewWindow()), must(b.pd.Register(b.buf, driver.LocalWrite|driver.WindowBind))
		key := b.bind(window, region, driver.Success)
		a.ends("a write through it", keyed(a.on(b, driver.OpWrite, 8), key), driver.Success)
		check(region.Close())
		b.bind(window, b.mr, driver.BindError)
	})
}

func TestCardKeepsAWindowToItsBoundsAndItsQueuePair(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, b := pair(t, c[0], c[0])
		key := b.bind(must(b.pd.NewWindow()), b.mr, driver.Success)
		x, y := *a, *b
		x.qp, y.qp = must(x.newQP(driver.RC, 0)), must(y.newQP(driver.RC, 0))
		x.aimAt(&y)
		y.aimAt(&x)
		connect(&x, &y)
		x.ends("another queue pair", keyed(x.on(b, driver.OpWrite, 8), key), driver.RemoteAccessError)
		a.ends("an atomic", keyed(a.on(b, driver.OpFetchAdd, 8), key), driver.Success)
		a.ends("a byte too many", keyed(a.on(b, driver.OpWrite, 9), key), driver.RemoteAccessError)
	})
}

func TestCardNeedsBothEndsToAgree(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		for name, test := range map[string]struct {
			spoil func(near, far *driver.QPAttr)
			op    driver.Opcode
			want  driver.Status
		}{
			"the PSN":       {func(a, _ *driver.QPAttr) { a.SendPSN++ }, driver.OpWrite, driver.RetriesExceeded},
			"the way back":  {func(_, b *driver.QPAttr) { b.Path.LID++ }, driver.OpWrite, driver.RetriesExceeded},
			"the MTU":       {func(a, _ *driver.QPAttr) { a.MTU = 2048 }, driver.OpWrite, driver.RemoteInvalidRequest},
			"the rights":    {func(_, b *driver.QPAttr) { b.Access = driver.RemoteRead }, driver.OpWrite, driver.RemoteAccessError},
			"a receive due": {func(a, _ *driver.QPAttr) { a.RNRRetries = 2 }, driver.OpSend, driver.RNRRetriesExceeded},
		} {
			a, b := unconnected(t, c[0], c[0])
			test.spoil(&a.attr, &b.attr)
			connect(a, b)
			a.ends(name, a.on(b, test.op, 2000), test.want)
		}
	})
}

func TestCardSleepsWhileIdle(t *testing.T) {
	simcard.Run(t, machine(), func(c cards) {
		a, b := pair(t, c[0], c[0])
		a.ends("a write", a.on(b, driver.OpWrite, 8), driver.Success)
		before := c[0].Counts().Rounds
		a.quiet()
		if rounds := c[0].Counts().Rounds - before; rounds > 2 { // which the write may still cause
			t.Errorf("it looked for work %d times", rounds)
		}
	})
}
