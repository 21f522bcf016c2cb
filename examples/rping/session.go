package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

// advert is the only message: it names a buffer, in big-endian order.
type advert struct {
	Addr     uint64
	Key, Len uint32
}

const advertSize = 16

func (a advert) region(rights mr.Access) mr.RemoteMemoryRegion {
	return mr.NewRemote(a.Addr, int(a.Len), a.Key, rights)
}

// session is one end of a connection. It always has a receive posted.
type session struct {
	cm     *rdma.CMConn
	dev    *rdma.Device
	pd     *rdma.PD
	poller *pollers.Poller
	queue  *pollers.Queue
	memory *mr.Allocator

	inbox, outbox, data mr.LocalMemoryRegion
	next                *pollers.Future
}

func (s *session) open(ctx context.Context, dataSize int) (err error) {
	s.memory = mr.NewAllocator(mr.AllocatorConfig{})
	for region, size := range map[*mr.LocalMemoryRegion]int{&s.inbox: advertSize, &s.outbox: advertSize, &s.data: dataSize} {
		if *region, err = s.memory.Alloc(size); err != nil {
			return err
		}
	}
	if s.dev, err = rdma.Open(s.cm.DeviceName()); err != nil {
		return err
	}
	if s.pd, err = s.dev.NewPD(); err != nil {
		return err
	}
	if s.poller, err = pollers.New(pollers.Config{}); err != nil {
		return err
	}
	if s.queue, err = s.poller.NewQueue(s.pd, rdma.QPConfig{}); err != nil {
		return err
	}
	if err := s.queue.QP().Init(rdma.InitAttr{}); err != nil {
		return err
	}
	s.next = s.queue.Recv(ctx, s.inbox)
	return nil
}

// close undoes as much of open as was done. The process is about to exit.
func (s *session) close() {
	_ = errors.Join(s.cm.Disconnect(), s.poller.Close(), s.cm.Close(), s.pd.Close(), s.dev.Close(),
		s.inbox.Free(), s.outbox.Free(), s.data.Free(), s.memory.Close())
}

// expose opens part of the data region to the peer, until the queue is closed.
func (s *session) expose(off, n int, rights mr.Access) ([]byte, advert, error) {
	part, err := s.data.Slice(off, n)
	if err != nil {
		return nil, advert{}, err
	}
	e, err := s.queue.Expose(part, rights)
	if err != nil {
		return nil, advert{}, err
	}
	return part.Bytes(), advert{Addr: e.Addr, Key: e.RemoteKey, Len: uint32(e.Len)}, nil
}

func (s *session) receive(ctx context.Context) (ad advert, err error) {
	got, err := s.next.Wait(ctx)
	if err != nil {
		return ad, err
	}
	if _, err := binary.Decode(s.inbox.Bytes()[:got.Bytes], binary.BigEndian, &ad); err != nil {
		return ad, fmt.Errorf("the peer is not rping: it sent %d bytes, not %d", got.Bytes, advertSize)
	}
	s.next = s.queue.Recv(ctx, s.inbox)
	return ad, nil
}

// ask advertises a buffer, and waits until the server has used it.
func (s *session) ask(ctx context.Context, ad advert) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if _, err := binary.Encode(s.outbox.Bytes(), binary.BigEndian, ad); err != nil {
		return err
	}
	if _, err := s.queue.Send(ctx, s.outbox).Wait(ctx); err != nil {
		return err
	}
	_, err := s.receive(ctx)
	return err
}

// explain names the cause of a flush or a timeout. A flush can arrive just
// before the news that the connection has ended.
func (s *session) explain(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("the peer was silent for %v", patience)
	}
	if failure, ok := errors.AsType[*rdma.CompletionError](err); ok && failure.Status == rdma.Flushed {
		select {
		case <-s.cm.Done():
			return errHungUp
		case <-time.After(patience):
		}
	}
	return err
}
