package conn

import (
	"context"
	"slices"

	"go.uber.org/zap"
)

// dispose releases a retired device once its connections have ended, so that a
// runtime can outlive any number of cards. If ctx ends first, Env.Close does it.
func (e *Env) dispose(ctx context.Context, d *Device) {
	conns, _ := e.snapshot()
	for _, c := range conns {
		if c.device != d {
			continue
		}
		select {
		case <-c.done:
		case <-ctx.Done():
			return
		}
	}
	if err := d.release(); err != nil {
		e.cfg.Log.Error("a failed device cannot be released", zap.String("device", d.info.Name), zap.Error(err))
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.closed {
		e.retired = slices.DeleteFunc(e.retired, func(r *Device) bool { return r == d })
	}
}
