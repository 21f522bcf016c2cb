package mem

import (
	"fmt"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/verbena-rdma/verbena/internal/fifo"
)

const modulePrefix = "github.com/verbena-rdma/verbena/"

// tracer remembers where the live regions were allocated.
type tracer struct {
	on   atomic.Bool
	mu   sync.Mutex
	live fifo.List[trace]
}

// trace stays with its block, so tracing makes no garbage.
type trace struct {
	node  fifo.Link[trace]
	size  int
	depth int // 0: not on the list
	stack [32]uintptr
}

// Trace makes every region counted from now on record its caller's stack.
func (a *Allocator) Trace() { a.tracer.on.Store(true) }

// Leaks describes the traced regions that have not been recycled, oldest first.
func (a *Allocator) Leaks() []string {
	t := &a.tracer
	t.mu.Lock()
	defer t.mu.Unlock()
	var leaks []string
	for tr := range t.live.All {
		leaks = append(leaks, fmt.Sprintf("region of %d bytes, allocated at:%s", tr.size, describe(tr.stack[:tr.depth])))
	}
	return leaks
}

func (t *tracer) record(b *block, size int) {
	if t.on.Load() {
		t.add(b, size)
	}
}

func (t *tracer) add(b *block, size int) {
	if b.trace == nil {
		b.trace = new(trace)
	}
	tr := b.trace
	tr.size = size
	tr.depth = runtime.Callers(3, tr.stack[:])
	t.mu.Lock()
	t.live.Push(&tr.node, tr)
	t.mu.Unlock()
}

func (t *tracer) forget(b *block) {
	if tr := b.trace; tr != nil && tr.depth > 0 {
		t.mu.Lock()
		tr.node.Leave()
		tr.depth = 0
		t.mu.Unlock()
	}
}

// describe lists the application's frames, or Verbena's if there are no others.
func describe(stack []uintptr) string {
	var theirs, ours strings.Builder
	frames := runtime.CallersFrames(stack)
	for more := true; more; {
		var f runtime.Frame
		f, more = frames.Next()
		if f.Function == "runtime.goexit" {
			continue
		}
		to := &theirs
		if strings.HasPrefix(f.Function, modulePrefix) && !strings.HasSuffix(f.File, "_test.go") {
			to = &ours
		}
		fmt.Fprintf(to, "\n\t%s\n\t\t%s:%d", f.Function, f.File, f.Line)
	}
	if theirs.Len() == 0 {
		return ours.String()
	}
	return theirs.String()
}
