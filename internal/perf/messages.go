package perf

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/verbena-rdma/verbena/mr"
)

// Messages up to this size are sent from and received into ordinary memory.
// Larger ones use regions, which spares them a copy.
const copyLimit = 4096

// inbox holds the latest message that was not empty.
type inbox struct {
	*end
	latest []byte
	buf    []byte
	region mr.LocalMemoryRegion
}

func newInbox(e *end) *inbox {
	in := &inbox{end: e}
	if e.Size <= copyLimit {
		in.buf = make([]byte, e.Size)
	}
	return in
}

func (in *inbox) recv() (int, error) {
	if in.buf != nil {
		n, err := in.conn.RecvInto(in.ctx, in.buf)
		if err == nil && n > 0 {
			in.latest = in.buf[:n]
		}
		return n, err
	}
	r, err := in.conn.Recv(in.ctx)
	if err != nil {
		return 0, err
	}
	if r.Len() == 0 {
		return 0, r.Free()
	}
	in.drop()
	in.region, in.latest = r, r.Bytes()
	return r.Len(), nil
}

func (in *inbox) drop() {
	if in.region.Len() > 0 {
		_ = in.region.Free()
	}
	in.region, in.latest = mr.LocalMemoryRegion{}, nil
}

func (e *end) send(bytes []byte, region mr.LocalMemoryRegion) error {
	if e.Size <= copyLimit {
		return e.conn.SendBytes(e.ctx, bytes)
	}
	return e.conn.Send(e.ctx, region)
}

func (e *end) tick() {
	if e.Tick {
		tick()
	}
}

func newEcho(e *end) (Workload, error) {
	region, err := e.alloc(e.Size)
	in, out := newInbox(e), region.Bytes()
	Scramble(out)
	do := func(n int) error {
		for range n {
			if err := e.send(out, region); err != nil {
				return err
			}
			if _, err := in.recv(); err != nil {
				return err
			}
			e.tick()
		}
		return nil
	}
	check := func() error {
		defer in.drop()
		return CheckEcho(out, in.latest)
	}
	return Workload{do, check}, err
}

func (e *end) serveEcho() error {
	in := newInbox(e)
	defer in.drop()
	for {
		if _, err := in.recv(); err != nil {
			return err
		}
		if err := e.send(in.latest, in.region); err != nil {
			return err
		}
		e.tick()
	}
}

// sender ends each Do with an empty message, which the server answers with the
// bytes that it has received since the last. If there were none, it answers with
// the checksum of the latest message.
type sender struct {
	*end
	region mr.LocalMemoryRegion
	out    []byte // its bytes
	window window
	reply  [wordSize]byte
}

func newSender(e *end) (Workload, error) {
	region, err := e.alloc(e.Size)
	w := &sender{end: e, region: region, out: region.Bytes(), window: newWindow(e)}
	Scramble(w.out)
	return Workload{w.do, w.check}, err
}

func (w *sender) do(n int) error {
	if err := w.sendAll(n); err != nil {
		return err
	}
	arrived, err := w.ask()
	if sent := uint64(n) * uint64(w.Size); err == nil && arrived != sent {
		return fmt.Errorf("%d bytes were sent, but %d arrived", sent, arrived)
	}
	return err
}

func (w *sender) sendAll(n int) error {
	if w.Depth > 1 && w.Size > copyLimit { // a small Send does not wait for the peer anyway
		return w.window.run(n, func() future { return w.conn.SendAsync(w.ctx, w.region) })
	}
	for range n {
		if err := w.send(w.out, w.region); err != nil {
			return err
		}
		w.tick()
	}
	return nil
}

func (w *sender) ask() (uint64, error) {
	if err := w.conn.SendBytes(w.ctx, nil); err != nil {
		return 0, err
	}
	_, err := w.conn.RecvInto(w.ctx, w.reply[:])
	return binary.LittleEndian.Uint64(w.reply[:]), err
}

func (w *sender) check() error {
	sum, err := w.ask()
	if err == nil && sum != uint64(crc32.ChecksumIEEE(w.out)) {
		return ErrCorrupt
	}
	Scramble(w.out)
	return err
}

func (e *end) serveSink() error {
	in := newInbox(e)
	defer in.drop()
	var reply [wordSize]byte
	for count := uint64(0); ; {
		n, err := in.recv()
		if err != nil {
			return err
		}
		if count += uint64(n); n > 0 {
			e.tick()
			continue
		}
		if count == 0 {
			count = uint64(crc32.ChecksumIEEE(in.latest))
		}
		binary.LittleEndian.PutUint64(reply[:], count)
		if err := e.conn.SendBytes(e.ctx, reply[:]); err != nil {
			return err
		}
		count = 0
	}
}
