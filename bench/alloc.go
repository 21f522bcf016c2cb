package main

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/runtime"
)

// latestBlock makes each block escape to the heap.
var latestBlock []byte

var errNotZeroed = errors.New("an allocation was not zeroed")

// dirt is the bits that were found set in new blocks.
type dirt struct{ bits byte }

// touch looks at one byte of a new block, and sets it.
func (d *dirt) touch(block []byte) {
	d.bits |= block[0]
	block[0] = 1
}

func (d *dirt) check() error {
	if d.bits != 0 {
		return errNotZeroed
	}
	return nil
}

func connectAlloc(w *worker) measurer {
	rt, size, found := must(runtime.New(runtime.Config{})), w.Spec.Size, new(dirt)
	return w.timing(perf.Workload{Check: found.check, Do: func(n int) error {
		for range n {
			r, err := rt.Alloc(size)
			if err != nil {
				return err
			}
			found.touch(r.Bytes())
			if err := r.Free(); err != nil {
				return err
			}
		}
		return nil
	}})
}

func connectHeap(w *worker) measurer {
	size, found := w.Spec.Size, new(dirt)
	return w.timing(perf.Workload{Check: found.check, Do: func(n int) error {
		for range n {
			latestBlock = make([]byte, size)
			found.touch(latestBlock)
		}
		return nil
	}})
}
