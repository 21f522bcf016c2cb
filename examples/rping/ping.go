package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/rdma"
)

// A ping has two halves. The client advertises its source, and the server reads
// it and answers; then the client advertises its sink, and the server writes the
// same bytes there and answers.

// patience bounds connecting, and each ping.
const patience = 10 * time.Second

var errHungUp = errors.New("the peer disconnected")

func (o *options) ping(ctx context.Context, addr netip.AddrPort) error {
	setup, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	cm, err := rdma.ResolveCM(setup, netip.Addr{}, addr)
	if err != nil {
		return err
	}
	s := &session{cm: cm}
	defer s.close()
	if err := s.open(ctx, 2*o.size); err != nil {
		return err
	}
	source, sourceAd, err := s.expose(0, o.size, mr.Read)
	if err != nil {
		return err
	}
	sink, sinkAd, err := s.expose(o.size, o.size, mr.Write)
	if err != nil {
		return err
	}
	if err := cm.Connect(setup, s.queue.QP(), nil); err != nil {
		return err
	}
	for n := 0; o.count == 0 || n < o.count; n++ {
		compose(source, n)
		for _, ad := range []advert{sourceAd, sinkAd} {
			if err := s.ask(ctx, ad); err != nil {
				return fmt.Errorf("ping %d: %w", n, s.explain(err))
			}
		}
		if o.validate && !bytes.Equal(source, sink) {
			return fmt.Errorf("ping %d: the echo differs from the ping", n)
		}
		o.show("ping data", sink)
	}
	return nil
}

// compose writes a C string that fills the buffer and differs from the last ping's.
func compose(buf []byte, n int) {
	const letters = 'z' - 'A' + 1
	tail := buf[copy(buf, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range tail {
		tail[i] = byte('A' + (n+i)%letters)
	}
	buf[len(buf)-1] = 0
}

func (o *options) show(label string, data []byte) {
	if o.verbose {
		text, _, _ := bytes.Cut(data, []byte{0})
		fmt.Fprintf(o.out, "%s: %s\n", label, text)
	}
}

func (o *options) serve(ctx context.Context, addr netip.AddrPort) error {
	l, err := rdma.ListenCM(addr)
	if err != nil {
		return err
	}
	defer l.Close()
	fmt.Fprintln(o.out, "listening on", l.Addr())
	cm, err := l.Next(ctx)
	if err != nil {
		return err
	}
	s := &session{cm: cm}
	defer s.close()
	if err := s.open(ctx, maxSize); err != nil {
		return err
	}
	setup, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	if err := cm.Accept(setup, s.queue.QP(), nil); err != nil {
		return err
	}
	for n := 0; ; n++ {
		if over, err := o.echo(ctx, s); err != nil {
			return fmt.Errorf("ping %d: %w", n, s.explain(err))
		} else if over {
			return nil
		}
	}
}

// echo serves one ping, unless the client has finished.
func (o *options) echo(ctx context.Context, s *session) (over bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	source, err := s.receive(ctx)
	if err != nil {
		if errors.Is(s.explain(err), errHungUp) {
			return true, nil
		}
		return false, err
	}
	data, err := s.data.Slice(0, int(source.Len))
	if err != nil {
		return false, fmt.Errorf("the client's ping is too long: %w", err)
	}
	if _, err := s.queue.Read(ctx, source.region(mr.Read), data).Wait(ctx); err != nil {
		return false, err
	}
	o.show("server ping data", data.Bytes())

	// An answer's bytes mean nothing, and if it fails, so does the next receive.
	s.queue.Send(ctx, s.outbox)
	sink, err := s.receive(ctx)
	if err != nil {
		return false, err
	}
	if _, err := s.queue.Write(ctx, sink.region(mr.Write), data).Wait(ctx); err != nil {
		return false, err
	}
	s.queue.Send(ctx, s.outbox)
	return false, nil
}
