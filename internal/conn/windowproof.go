package conn

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	proofStepTimeout = time.Second
	proofPause       = 100 * time.Microsecond
	proofWord        = 8
	// Its multiples read the same in the byte order of any device's atomics.
	everyByte = 0x0101010101010101
)

// vetWindows tries a device's windows before its first connection. A card can
// claim them and refuse every bind, and a failed bind loses its connection.
func (e *Env) vetWindows(at port) {
	d := at.device
	d.vetting.Lock()
	defer d.vetting.Unlock()
	if d.vetted || !d.attr.SafeWindows {
		return
	}
	err := proveWindows(at)
	d.vetted = !errors.Is(err, errNotTried)
	if d.useWindows.Store(err == nil); err != nil {
		e.cfg.Log.Warn("memory windows do not work, so leases are registrations", zap.String("device", d.info.Name), zap.Error(err))
	}
}

// errNotTried marks a failure that may pass, such as a shortage of locked memory.
var errNotTried = errors.New("they could not be tried, and will be again at the next connection")

// windowProof is a throwaway pair of queue pairs that are connected to each other.
type windowProof struct {
	cq               *rdma.CQ
	lender, borrower queuePair
	window           *rdma.Window
	region           *rdma.MR
	local            []byte // the region's second word; the window covers its first
	written          uint64
	key              uint32
}

// proveWindows takes a window through all that a lease does with it.
func proveWindows(at port) error {
	var p windowProof
	defer p.close()
	if err := p.open(at); err != nil {
		return fmt.Errorf("%w: %w", errNotTried, err)
	}
	rights, steps := rdma.RemoteRead|rdma.RemoteWrite, []rdma.Opcode{rdma.OpBind, rdma.OpWrite, rdma.OpRead}
	if at.device.attr.Atomics {
		rights, steps = rights|rdma.RemoteAtomic, append(steps, rdma.OpFetchAdd)
	}
	for i, op := range append(steps, rdma.OpInvalidate, rdma.OpBind, rdma.OpWrite, rdma.OpInvalidate) {
		binary.NativeEndian.PutUint64(p.local, uint64(i+1)*everyByte) // not what the window holds
		if err := p.try(op, rights); err != nil {
			return fmt.Errorf("step %d, %v: %w", i+1, op, err)
		}
	}
	return nil
}

func (p *windowProof) open(at port) (err error) {
	d, memory := at.device, make([]byte, 2*proofWord)
	p.local = memory[proofWord:]
	if p.region, err = d.domain.Register(memory, rdma.LocalWrite|rdma.WindowBind); err != nil {
		return err
	}
	if p.window, err = d.pd.NewWindow(); err != nil {
		return err
	}
	if p.cq, err = mem.MakingRoom(func() (*rdma.CQ, error) { return d.NewCQ(rdma.CQConfig{Depth: 15}) }); err != nil {
		return err
	}
	cfg := rdma.QPConfig{SendCQ: p.cq, SendDepth: 4, RecvDepth: 1, Port: at.number, GIDIndex: at.gidIndex}
	for _, qp := range [...]*queuePair{&p.lender, &p.borrower} {
		if *qp, err = d.newQueuePair(cfg); err != nil {
			return err
		}
	}
	if err := p.lender.Connect(p.borrower.Endpoint()); err != nil {
		return err
	}
	return p.borrower.Connect(p.lender.Endpoint())
}

func (p *windowProof) close() {
	_ = p.window.Close()
	_ = p.lender.Close()
	_ = p.borrower.Close()
	_ = p.cq.Close()
	_ = p.region.Close()
}

func (p *windowProof) try(op rdma.Opcode, rights rdma.Access) error {
	addr := p.region.Addr()
	switch op {
	case rdma.OpBind:
		p.key = p.window.NextKey()
		bind := &rdma.Binding{Window: p.window, MR: p.region, Addr: addr, Len: proofWord, Access: rights}
		return p.run(p.lender, rdma.SendRequest{Op: op, Bind: bind})
	case rdma.OpInvalidate:
		return p.run(p.lender, rdma.SendRequest{Op: op})
	default:
		local := rdma.SGE{Addr: addr + proofWord, Len: proofWord, Key: p.region.LocalKey()}
		if op == rdma.OpWrite {
			p.written = binary.NativeEndian.Uint64(p.local)
		}
		err := p.run(p.borrower, rdma.SendRequest{Op: op, RemoteAddr: addr, SGEs: []rdma.SGE{local}})
		if err == nil && binary.NativeEndian.Uint64(p.local) != p.written {
			err = errors.New("it did not fetch what was written")
		}
		return err
	}
}

// run posts one request with the window's key, and waits for its completion.
func (p *windowProof) run(qp queuePair, r rdma.SendRequest) error {
	r.Flags, r.RemoteKey = rdma.Signaled, p.key
	if _, err := qp.PostSend([]rdma.SendRequest{r}); err != nil {
		return err
	}
	var done [1]rdma.Completion
	for deadline := time.Now().Add(proofStepTimeout); ; time.Sleep(proofPause) {
		late := time.Now().After(deadline) // before the poll, so that a stalled process does not blame the device
		switch n, err := p.cq.Poll(done[:]); {
		case err != nil:
			return err
		case n > 0:
			return done[0].Err()
		case late:
			return fmt.Errorf("no completion within %v", proofStepTimeout)
		}
	}
}
