package main

import (
	"context"
	"errors"

	"github.com/verbena-rdma/verbena/runtime"
)

// latestBlock makes each block escape to the heap.
var latestBlock []byte

var errNotZeroed = errors.New("an allocation was not zeroed")

// slabBlocks and heapBlocks each take a block, look at one byte and set it.
type slabBlocks struct {
	rt   *runtime.Runtime
	size int
	dirt
}

type heapBlocks struct {
	size int
	dirt
}

// dirt is the bits that were found set in new blocks.
type dirt struct{ bits byte }

func (d *dirt) touch(block []byte) {
	d.bits |= block[0]
	block[0] = 1
}

func (d *dirt) Check() error {
	if d.bits != 0 {
		return errNotZeroed
	}
	return nil
}

func (w *slabBlocks) Do(n int) error {
	for range n {
		r, err := w.rt.Alloc(w.size)
		if err != nil {
			return err
		}
		w.touch(r.Bytes())
		if err := r.Free(); err != nil {
			return err
		}
	}
	return nil
}

func (w *heapBlocks) Do(n int) error {
	for range n {
		latestBlock = make([]byte, w.size)
		w.touch(latestBlock)
	}
	return nil
}

func connectAlloc(_ context.Context, j job) (measurer, error) {
	rt, err := runtime.New(runtime.Config{})
	return j.timing(&slabBlocks{rt: rt, size: j.Spec.Size}), err
}

func connectHeap(_ context.Context, j job) (measurer, error) {
	return j.timing(&heapBlocks{size: j.Spec.Size}), nil
}
