package perf

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

// Op is the operation that a test repeats.
type Op string

// The operations.
const (
	Echo   Op = "echo"   // a message, and the same bytes back
	Send   Op = "send"   // messages one way
	Read   Op = "read"   // from a region that the server lends
	Write  Op = "write"  // to such a region
	Atomic Op = "atomic" // FetchAdd on one of its words
	RPC    Op = "rpc"    // a call whose reply is its request
)

// The most that a client may ask of a server.
const (
	MaxSize  = 64 << 20
	MaxDepth = 1 << 14

	maxCallBytes = 1 << 30
)

// Spec describes a test. A connection carries one, and its first message is this.
type Spec struct {
	Op    Op
	Size  int
	Depth int // calls outstanding at once; 0 is 1, which uses the blocking call
	Batch int // for Write: transfers in each call, which count as an operation each
	Bulk  int // for Echo: the size of the reads of [Test.Bulk]
	Reads int // how many of those are outstanding at once

	// For Echo and Send: both ends read the cycle counter once for each message or
	// round trip, because ucx_perftest cannot be told not to.
	Tick bool
}

// Unit is the number of operations that fill the test's pipeline.
func (s Spec) Unit() int { return max(s.Depth, 1) * max(s.Batch, 1) }

// span is the bytes that one call moves.
func (s Spec) span() int { return s.Size * max(s.Batch, 1) }

// Validate says what is out of range.
func (s Spec) Validate() error {
	switch {
	case s.Size < 1 || s.Size > MaxSize:
		return fmt.Errorf("the size is %d; use 1 to %d bytes", s.Size, MaxSize)
	case s.Depth < 0 || s.Depth > MaxDepth:
		return fmt.Errorf("the depth is %d; use 1 to %d", s.Depth, MaxDepth)
	case s.Op == RPC && s.Depth > maxCallBytes/s.Size:
		return fmt.Errorf("the depth is %d, and each caller has its own buffers; use at most %d for %d bytes", s.Depth, maxCallBytes/s.Size, s.Size)
	case s.Bulk < 0 || s.Bulk > MaxSize:
		return fmt.Errorf("the bulk size is %d; use at most %d bytes", s.Bulk, MaxSize)
	case s.Batch != 0 && s.Op != Write:
		return errors.New("only writes go in batches")
	case s.Batch < 0 || s.Batch > MaxSize/s.Size:
		return fmt.Errorf("a batch is %d transfers; use at most %d of this size", s.Batch, MaxSize/s.Size)
	}
	return nil
}

// answer is the server's first message.
type answer struct {
	Refusal string   `json:",omitempty"`
	Token   mr.Token `json:",omitempty"`
}

// end is what either side of a test works with.
type end struct {
	ctx  context.Context
	rt   *runtime.Runtime
	conn *runtime.Conn
	Spec
	regions *[]mr.LocalMemoryRegion
	client  *rpc.Client
}

func newEnd(ctx context.Context, rt *runtime.Runtime, conn *runtime.Conn, spec Spec) *end {
	return &end{ctx: ctx, rt: rt, conn: conn, Spec: spec, regions: new([]mr.LocalMemoryRegion)}
}

// alloc returns a region that lasts as long as the test.
func (e *end) alloc(n int) (mr.LocalMemoryRegion, error) {
	r, err := e.rt.Alloc(n)
	if err == nil {
		*e.regions = append(*e.regions, r)
	}
	return r, err
}

func (e *end) close() error {
	for _, r := range *e.regions {
		_ = r.Free()
	}
	if e.client != nil {
		_ = e.client.Close()
	}
	return e.conn.Close()
}

func sendJSON[T Spec | answer](e *end, v T) error {
	text, err := json.Marshal(v)
	if err != nil {
		return err
	}
	return e.conn.SendBytes(e.ctx, text)
}

func recvJSON[T Spec | answer](ctx context.Context, e *end, v *T) error {
	text := make([]byte, 512)
	n, err := e.conn.RecvInto(ctx, text)
	if errors.Is(err, io.ErrShortBuffer) || err == nil && json.Unmarshal(text[:n], v) != nil {
		return errors.New("the peer is not verbena perf")
	}
	return err
}

// Test is the client's end of a test.
type Test struct {
	Workload
	Bulk Workload // reads on the same connection, if the Spec asks for them
	end  *end
}

// Open starts a test against [Serve]. It owns conn, and ctx governs every operation.
func Open(ctx context.Context, rt *runtime.Runtime, conn *runtime.Conn, spec Spec) (*Test, error) {
	t := &Test{end: newEnd(ctx, rt, conn, spec)}
	token, err := t.end.propose()
	if err == nil {
		t.Workload, err = t.end.workload(token)
	}
	if err == nil && spec.Op == Echo && spec.Bulk > 0 {
		bulk := *t.end
		bulk.Spec = Spec{Op: Read, Size: spec.Bulk, Depth: spec.Reads}
		t.Bulk, err = newTransfers(&bulk, token)
	}
	if err != nil {
		_ = t.Close()
		return nil, err
	}
	return t, nil
}

// Close ends the test and its connection.
func (t *Test) Close() error { return t.end.close() }

const answerTimeout = 30 * time.Second

func (e *end) propose() (mr.Token, error) {
	if err := e.Validate(); err != nil {
		return nil, err
	}
	if err := sendJSON(e, e.Spec); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(e.ctx, answerTimeout)
	defer cancel()
	var a answer
	if err := recvJSON(ctx, e, &a); err != nil {
		return nil, fmt.Errorf("the server did not take the test; is it 'verbena perf -listen'? %w", err)
	}
	if a.Refusal != "" {
		return nil, fmt.Errorf("the server refused: %q", a.Refusal)
	}
	return a.Token, nil
}

func (e *end) workload(token mr.Token) (Workload, error) {
	switch e.Op {
	case Echo:
		return newEcho(e)
	case Send:
		return newSender(e)
	case Read, Write:
		return newTransfers(e, token)
	case Atomic:
		return newAdder(e, token)
	case RPC:
		return newCalls(e), nil
	}
	return Workload{}, errUnknown(e.Op)
}

func errUnknown(op Op) error { return fmt.Errorf("the operation %.20q is unknown", op) }

// Serve is the other end of one test. It closes conn, and returns nil if the
// client did, or [io.EOF] if the client did so without starting a test.
func Serve(ctx context.Context, rt *runtime.Runtime, conn *runtime.Conn) error {
	e := newEnd(ctx, rt, conn, Spec{})
	defer func() { _ = e.close() }()
	if err := recvJSON(ctx, e, &e.Spec); err != nil {
		return err
	}
	serve, token, err := e.prepare()
	if err != nil {
		return errors.Join(err, sendJSON(e, answer{Refusal: fmt.Sprintf("%.300s", err)}))
	}
	if err := sendJSON(e, answer{Token: token}); err != nil {
		return err
	}
	if err := serve(); !errors.Is(err, io.EOF) && !errors.Is(conn.Err(), io.EOF) {
		return err
	}
	return nil
}

func (e *end) prepare() (serve func() error, token mr.Token, err error) {
	if err := e.Validate(); err != nil {
		return nil, nil, err
	}
	switch e.Op {
	case Echo:
		if e.Bulk > 0 {
			token, err = e.lend(e.Bulk, mr.Read|mr.Write)
		}
		return e.serveEcho, token, err
	case Send:
		return e.serveSink, nil, nil
	case RPC:
		return e.serveCalls, nil, nil
	case Read, Write:
		token, err = e.lend(e.span(), mr.Read|mr.Write)
		return e.awaitClose, token, err
	case Atomic:
		token, err = e.lend(wordSize, mr.Atomic)
		return e.awaitClose, token, err
	}
	return nil, nil, errUnknown(e.Op)
}
