package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

// With -c, a C server wants a zero at the start of every page.
const pageSize = 4096

func (p *player) play(ctx context.Context) (time.Duration, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go p.watch(ctx, cancel)
	round := p.serveRound
	if p.host != "" {
		round = p.clientRound
	}
	start := time.Now()
	for i := range p.iters {
		if err := round(ctx, i); err != nil {
			if ctx.Err() != nil {
				err = context.Cause(ctx)
			}
			return 0, fmt.Errorf("after %d of %d round trips: %w", i, p.iters, err)
		}
		p.rounds.Add(1)
	}
	return time.Since(start), nil
}

// watch ends a game that has stalled: an idle queue pair never notices a dead peer.
func (p *player) watch(ctx context.Context, cancel context.CancelCauseFunc) {
	const looks = 4
	for seen, quiet := int64(0), 0; quiet < looks; quiet++ {
		select {
		case <-ctx.Done():
			return
		case <-time.After(p.timeout / looks):
		}
		if now := p.rounds.Load(); now != seen {
			seen, quiet = now, -1
		}
	}
	cancel(fmt.Errorf("the peer was silent for %v: it has gone, a packet was lost, or its service, -s, -m or -n differs", p.timeout))
}

func (p *player) clientRound(ctx context.Context, i int) error {
	if p.check {
		fill(p.out, i)
	}
	if _, err := p.qp.PostSend(p.send[:]); err != nil {
		return err
	}
	if err := p.await(ctx, i+1, i+1); err != nil {
		return err
	}
	if p.check && !bytes.Equal(p.in, p.out) {
		return errors.New("invalid data: the echo differs from the message")
	}
	return nil
}

func (p *player) serveRound(ctx context.Context, i int) error {
	if err := p.await(ctx, i, i+1); err != nil {
		return err
	}
	for at := 0; p.check && at < p.size; at += pageSize {
		if p.in[at] != 0 {
			return fmt.Errorf("invalid data in page %d; does the client have -c too?", at/pageSize)
		}
	}
	if _, err := p.qp.PostSend(p.send[:]); err != nil || i+1 < p.iters {
		return err
	}
	return p.await(ctx, p.iters, p.iters)
}

// await takes completions until so many sends and receives have ended.
func (p *player) await(ctx context.Context, sends, receives int) error {
	for p.sent < sends || p.received < receives {
		n, err := p.cq.Poll(p.batch[:])
		for i := 0; i < n && err == nil; i++ {
			err = p.count(&p.batch[i])
		}
		if n == 0 && err == nil {
			err = p.idle(ctx)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *player) count(done *rdma.Completion) error {
	if err := done.Err(); err != nil {
		return err
	}
	if done.Op != rdma.DidRecv {
		p.sent++
		return nil
	}
	if got := int(done.Bytes) - p.header; got != p.size {
		return fmt.Errorf("the peer sent %d bytes, not %d; give both ends the same -s", got, p.size)
	}
	p.received++
	if p.offered-p.received > 1 {
		return nil
	}
	return p.replenish()
}

// idle follows an empty poll. Arming ignores what has already arrived, so there
// is another poll between it and the sleep.
func (p *player) idle(ctx context.Context) (err error) {
	switch {
	case p.channel == nil:
		return ctx.Err()
	case p.armed:
		if _, err = p.channel.Wait(ctx); err != nil {
			return err
		}
	}
	p.armed = true
	return p.cq.Arm()
}

func fill(message []byte, round int) {
	for i := range message {
		message[i] = byte(i + round)
	}
	for at := 0; at < len(message); at += pageSize {
		message[at] = 0
	}
}
