package faults

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/runtime"
)

// handshakeFailures keeps a server's log entries of failed handshakes. It drops
// the others, which would grow for as long as a soak runs.
type handshakeFailures struct {
	mu      sync.Mutex
	entries []string
}

func (h *handshakeFailures) logger() *zap.Logger {
	return zap.New(zapcore.NewCore(zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig()), zapcore.AddSync(h), zap.DebugLevel))
}

func (h *handshakeFailures) Write(p []byte) (int, error) {
	if entry := string(p); strings.Contains(entry, "handshake failed") {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.entries = append(h.entries, entry)
	}
	return len(p), nil
}

func (h *handshakeFailures) report() (n int, text string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.entries), strings.Join(h.entries, "")
}

// dial is rt.Dial, with an error that tells the server's side too.
func (h *handshakeFailures) dial(ctx context.Context, rt *runtime.Runtime, addr string) (*runtime.Conn, error) {
	before, _ := h.report()
	start := time.Now()
	c, err := rt.Dial(ctx, addr)
	if err == nil {
		return c, nil
	}
	took := time.Since(start)
	// The server may notice after the dialler, or never.
	n, text := h.report()
	for ; n == before && ctx.Err() == nil; n, text = h.report() {
		time.Sleep(time.Millisecond)
	}
	return nil, fmt.Errorf("a dial failed after %v: %w\nthe server logged %d failed handshakes:\n%s", took, err, n, text)
}

func TestFailedDialTellsBothSides(t *testing.T) {
	failures := new(handshakeFailures)
	server := newRuntime(t, runtime.Config{Transports: []runtime.Transport{runtime.TCP}, Logger: failures.logger()})
	rt := newRuntime(t, runtime.Config{Transports: []runtime.Transport{runtime.SHM}})
	_, err := failures.dial(testenv.Context(t), rt, listen(t, server).Addr().String())
	wantText(t, err, "failed after", "this side offers [shm]", "handshake failed", "this side offers [tcp]")
}
