package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"

	"github.com/verbena-rdma/verbena/bench/internal/report"
	"github.com/verbena-rdma/verbena/internal/perf"
	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	pagesPerRequest = 1000
	pagesPerPool    = 2 * pagesPerRequest
)

func pageCases() (cases []benchmark) {
	const method = "Means of a request, from the owner's choice of 1,000 pages out of 2,000 until it knows that they are filled from 1,000 scattered pages of the peer's. " +
		"LendAll, a message with the token, WriteAsync, Finish and Wait, against a message with the pages' numbers, " +
		"WriteBatch through a standing lease on the whole pool, and a message right behind it."
	for _, place := range []struct {
		name      string
		transport runtime.Transport
	}{{"shm", runtime.SHM}, {"tcp", runtime.TCP}, {"card", runtime.Verbs}, {"rxe", runtime.Verbs}} {
		for _, size := range []int{32 * kib, 4 * kib} {
			with := func(program string) contender {
				j := verbena(place.transport, perf.Spec{Size: size}, meanTime)
				if j.Program = program; place.name == "card" {
					j.Cards = &oneCard
				}
				return j
			}
			c := benchmark{
				name: fmt.Sprintf("%s/pages-%dk", place.name, size/kib), title: fmt.Sprintf("1,000 scattered pages of %d KiB", size/kib),
				unit: report.Nanoseconds, method: method, ours: with("pages"), peerName: "a lease on the pool", peer: with("pool"),
			}
			if size == 32*kib {
				c.headline, c.target = true, atMost(1.25)
			}
			cases = append(cases, c)
		}
	}
	return cases
}

// paging is a way to have pages filled: the client owns them, and the server writes.
type paging struct {
	// open returns the call that has some pages of p filled.
	open func(ctx context.Context, c *runtime.Conn, p *pagePool) (request func(numbers []int) error)
	// fill answers requests with the bytes of sources.
	fill func(ctx context.Context, c *runtime.Conn, sources []mr.LocalMemoryRegion) error
}

var (
	lentPages = paging{openPages, fillPages}
	lentPool  = paging{openPool, fillPool}
)

func openPages(ctx context.Context, c *runtime.Conn, p *pagePool) func([]int) error {
	list := make([]mr.LocalMemoryRegion, pagesPerRequest)
	return func(numbers []int) error {
		for i, n := range numbers {
			list[i] = p.pages[n]
		}
		lease, err := c.LendAll(ctx, list, mr.Write, 0)
		if err != nil {
			return err
		}
		if err := c.SendBytes(ctx, lease.Token()); err != nil {
			return err
		}
		return lease.Wait(ctx)
	}
}

func fillPages(ctx context.Context, c *runtime.Conn, sources []mr.LocalMemoryRegion) error {
	for token := make([]byte, 64); ; {
		remote, err := borrowNext(ctx, c, token)
		if err != nil {
			return err
		}
		c.WriteAsync(ctx, remote, sources...)
		if err := c.Finish(ctx, remote); err != nil {
			return err
		}
	}
}

func borrowNext(ctx context.Context, c *runtime.Conn, token []byte) (mr.RemoteMemoryRegion, error) {
	n, err := c.RecvInto(ctx, token)
	if err != nil {
		return mr.RemoteMemoryRegion{}, err
	}
	return c.Borrow(token[:n])
}

func openPool(ctx context.Context, c *runtime.Conn, p *pagePool) func([]int) error {
	lease := must(c.Lend(ctx, p.whole, mr.Write, 0))
	check(c.SendBytes(ctx, lease.Token()))
	message := make([]byte, 2*pagesPerRequest)
	return func(numbers []int) error {
		for i, n := range numbers {
			binary.LittleEndian.PutUint16(message[2*i:], uint16(n))
		}
		if err := c.SendBytes(ctx, message); err != nil {
			return err
		}
		_, err := c.RecvInto(ctx, nil)
		return err
	}
}

func fillPool(ctx context.Context, c *runtime.Conn, sources []mr.LocalMemoryRegion) error {
	message, transfers := make([]byte, 2*pagesPerRequest), make([]runtime.Transfer, len(sources))
	pool, err := borrowNext(ctx, c, message)
	for err == nil {
		if _, err := c.RecvInto(ctx, message); err != nil {
			return err
		}
		for i, page := range sources {
			transfers[i].Local = page
			if transfers[i].Remote, err = pool.Slice(int(binary.LittleEndian.Uint16(message[2*i:]))*page.Len(), page.Len()); err != nil {
				return err
			}
		}
		written := c.WriteBatch(ctx, transfers)
		if err = c.SendBytes(ctx, nil); err == nil {
			_, err = written.Wait(ctx)
		}
	}
	return err
}

type pagePool struct {
	whole mr.LocalMemoryRegion
	pages []mr.LocalMemoryRegion
}

func newPagePool(rt *runtime.Runtime, size int) *pagePool {
	p := &pagePool{must(rt.Alloc(pagesPerPool * size)), make([]mr.LocalMemoryRegion, pagesPerPool)}
	for i := range p.pages {
		p.pages[i] = must(p.whole.Slice(i*size, size))
	}
	return p
}

// scatter returns the same numbers for the same seed.
func scatter(seed uint64) []int {
	return rand.New(rand.NewPCG(seed, 0)).Perm(pagesPerPool)[:pagesPerRequest]
}

// pageBytes is what the i'th page of a request is filled with.
func pageBytes(i, size int) []byte {
	return bytes.Repeat(binary.LittleEndian.AppendUint16(nil, uint16(i+1)), size/2)
}

func (way paging) serve(w *worker) {
	pool := newPagePool(w.rt, w.Spec.Size)
	var sources []mr.LocalMemoryRegion
	for i, n := range scatter(0) {
		copy(pool.pages[n].Bytes(), pageBytes(i, w.Spec.Size))
		sources = append(sources, pool.pages[n])
	}
	w.serveConns(func(c *runtime.Conn) error { return errors.Join(way.fill(w.ctx, c, sources), c.Close()) })
}

// connect takes turns among some lists of pages.
func (way paging) connect(w *worker) measurer {
	pool := newPagePool(w.rt, w.Spec.Size)
	request := way.open(w.ctx, w.dial(w.Server[0]), pool)
	lists, made := [][]int{scatter(1), scatter(2), scatter(3)}, 0
	next := func() error {
		list := lists[made%len(lists)]
		made++
		return request(list)
	}
	verify := func() error { return pool.verify(request, lists[0]) }
	check(verify()) // which also faults the pool in
	return w.timing(repeating(next, verify))
}

// verify makes one more request, and looks at every page of the pool.
func (p *pagePool) verify(request func([]int) error, numbers []int) error {
	whole := p.whole.Bytes()
	clear(whole)
	if err := request(numbers); err != nil {
		return err
	}
	for i, n := range numbers {
		page := p.pages[n].Bytes()
		if !bytes.Equal(page, pageBytes(i, len(page))) {
			return fmt.Errorf("page %d of a request has the wrong bytes", i)
		}
		clear(page)
	}
	if bytes.Count(whole, []byte{0}) != len(whole) {
		return errors.New("a page was written that no request named")
	}
	return nil
}
