package stream

import (
	"context"
	"sync"
	"time"
)

// deadline is a context that is cancelled when a movable time passes. A new one
// is made only after that, so moving a deadline affects calls that already wait.
type deadline struct {
	parent context.Context

	mu     sync.Mutex
	ctx    context.Context
	cancel context.CancelFunc
	when   time.Time
	timer  *time.Timer
}

func (d *deadline) init(parent context.Context) {
	d.parent = parent
	d.ctx, d.cancel = context.WithCancel(parent)
}

func (d *deadline) context() context.Context {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.ctx
}

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.when = (time.Time{}); d.timer != nil {
		d.timer.Stop()
	}
	now := time.Now()
	left := t.Sub(now)
	if d.parent.Err() != nil || !t.IsZero() && left <= 0 {
		d.cancel()
		return
	}
	if d.ctx.Err() != nil {
		d.ctx, d.cancel = context.WithCancel(d.parent)
	}
	if t.IsZero() {
		return
	}
	if d.when = now.Add(left); d.timer == nil {
		d.timer = time.AfterFunc(left, d.expire)
	} else {
		d.timer.Reset(left)
	}
}

// expire may run for a deadline that has been moved since.
func (d *deadline) expire() {
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.when.IsZero() && !time.Now().Before(d.when) {
		d.cancel()
	}
}
