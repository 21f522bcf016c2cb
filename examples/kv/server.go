package main

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const (
	minMemory = 64 << 10
	// No value may take more than this part of the arena.
	largestShare = 8
)

// Server is the cache. Serve and Shutdown are those of its rpc.Server.
type Server struct {
	*rpc.Server
	store *store

	mu     sync.Mutex
	leases map[*runtime.Conn]*runtime.Lease // of the arena
}

// NewServer returns a cache that holds its values in so many bytes of rt's memory.
func NewServer(rt *runtime.Runtime, memory int) (*Server, error) {
	if memory < minMemory {
		return nil, fmt.Errorf("%d bytes of memory are too few; give it at least %d", memory, minMemory)
	}
	arena, err := rt.Alloc(memory)
	if err != nil {
		return nil, err
	}
	s := &Server{Server: rpc.NewServer(rpc.ServerConfig{}), store: newStore(arena), leases: map[*runtime.Conn]*runtime.Lease{}}
	s.Handle(methodPut, s.put)
	s.Handle(methodGet, s.get)
	s.Handle(methodDelete, s.delete)
	s.Handle(methodArena, s.lendArena)
	return s, nil
}

// Stats takes a snapshot.
func (s *Server) Stats() Stats { return s.store.snapshot() }

// Close cancels the running calls, waits for their handlers, and frees the arena.
func (s *Server) Close() error {
	return errors.Join(s.Server.Close(), s.Shutdown(context.Background()), s.store.arena.Free())
}

func (s *Server) put(ctx context.Context, key, reply []byte) ([]byte, error) {
	lent, ok := rpc.RegionFrom(ctx)
	if maxValue := s.store.arena.Len() / largestShare; !ok || len(key) > maxKey || lent.Len() > maxValue {
		return nil, &rpc.RemoteError{Code: codeInvalid, Message: fmt.Sprintf("a put needs a key of at most %d bytes and a lent value of at most %d", maxKey, maxValue)}
	}
	r := s.store.reserve(lent.Len())
	if r == nil {
		return nil, &rpc.RemoteError{Code: codeBusy, Message: "transfers are using all of the memory; try again"}
	}
	defer s.store.unpin(r)
	value, err := s.store.value(r)
	if err == nil {
		err = settled(value, rpc.ConnFrom(ctx).Read(ctx, lent, value))
	}
	if err != nil {
		return nil, err
	}
	s.store.publish(string(key), r, checksum(value.Bytes()))
	return reply, nil
}

func (s *Server) get(ctx context.Context, key, reply []byte) ([]byte, error) {
	r, at := s.store.find(string(key))
	if r == nil {
		return nil, &rpc.RemoteError{Code: codeNotFound, Message: "no such key"}
	}
	defer s.store.unpin(r)
	value, err := s.store.value(r)
	if err == nil {
		reply, err = at.append(reply)
	}
	switch lent, _ := rpc.RegionFrom(ctx); {
	case err != nil:
	case value.Len() <= maxInline:
		reply = append(reply, value.Bytes()...)
	case value.Len() <= lent.Len():
		err = settled(value, rpc.ConnFrom(ctx).Write(ctx, lent, value))
	}
	return reply, err
}

// settled returns a transfer's error once the device is done with its bytes. A
// cancelled transfer runs on, and the record must stay pinned until it has ended.
func settled(value mr.LocalMemoryRegion, err error) error {
	if errors.Is(err, runtime.ErrInFlight) {
		return errors.Join(err, value.Settle(context.Background()))
	}
	return err
}

func (s *Server) delete(_ context.Context, key, reply []byte) ([]byte, error) {
	s.store.delete(string(key))
	return reply, nil
}

// lendArena grants each connection one lease, however often it asks.
func (s *Server) lendArena(ctx context.Context, _, reply []byte) ([]byte, error) {
	conn := rpc.ConnFrom(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.leases[conn] == nil {
		lease, err := conn.Lend(ctx, s.store.arena, mr.Read, 0)
		if err != nil {
			return nil, err
		}
		s.leases[conn] = lease
		go func() {
			<-lease.Done() // with the connection, at the latest
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.leases, conn)
		}()
	}
	return append(reply, s.leases[conn].Token()...), nil
}
