// Package dial chooses among the addresses of a name.
package dial

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
	"time"
)

// maxHeadStart is how long an address may be silent before the next is tried beside it.
const maxHeadStart = 250 * time.Millisecond

type (
	spreadKey   struct{}
	answeredKey struct{}
)

// Spread returns a context in which Race begins at a random address, not the resolver's first.
func Spread(ctx context.Context) context.Context { return context.WithValue(ctx, spreadKey{}, true) }

// Answered tells the Race that ctx is part of, if any, that the address is alive. No other is
// tried until it fails, however long its handshake takes.
func Answered(ctx context.Context) {
	if answered, ok := ctx.Value(answeredKey{}).(*atomic.Bool); ok {
		answered.Store(true)
	}
}

// Race returns the first connection that try makes to one of the addresses of addr, and closes any others.
func Race[C io.Closer](ctx context.Context, addr string, try func(ctx context.Context, addr string) (C, error)) (won C, err error) {
	addrs, err := resolve(ctx, addr)
	if err != nil {
		return won, err
	}
	if len(addrs) == 1 {
		return try(ctx, addrs[0])
	}
	headStart := maxHeadStart
	if deadline, ok := ctx.Deadline(); ok {
		headStart = min(headStart, max(time.Until(deadline)/time.Duration(2*len(addrs)), time.Millisecond))
	}

	type result struct {
		index int
		conn  C
		err   error
	}
	var answered []*atomic.Bool // for each address that was tried: it is alive, and has not failed
	results, errs, running := make(chan result), make([]error, len(addrs)), 0
	ctx, cancel := context.WithCancel(ctx)
	defer func() {
		cancel()
		for range running {
			if r := <-results; r.err == nil {
				go func() { _ = r.conn.Close() }() // which may wait for the peer
			}
		}
	}()
	for running > 0 || len(answered) < len(addrs) {
		if i := len(answered); i < len(addrs) && !slices.ContainsFunc(answered, (*atomic.Bool).Load) {
			answered = append(answered, new(atomic.Bool))
			ctx := context.WithValue(ctx, answeredKey{}, answered[i])
			running++
			go func() {
				c, err := try(ctx, addrs[i])
				results <- result{i, c, err}
			}()
		}
		select {
		case r := <-results:
			if running--; r.err == nil {
				return r.conn, nil
			}
			errs[r.index] = fmt.Errorf("at %s: %w", addrs[r.index], r.err)
			answered[r.index].Store(false)
		case <-time.After(headStart):
		}
	}
	return won, errors.Join(errs...)
}

// resolve leaves whatever is not a name to package net, which also explains a malformed address.
func resolve(ctx context.Context, addr string) ([]string, error) {
	host, port, err := net.SplitHostPort(addr)
	if _, notIP := netip.ParseAddr(host); err != nil || host == "" || notIP == nil {
		return []string{addr}, nil
	}
	ips, err := net.DefaultResolver.LookupIPAddr(ctx, host)
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: "tcp", Err: err}
	}
	var families [2][]string // the resolver's preferred one first
	for _, ip := range ips {
		family := &families[0]
		if (ip.IP.To4() == nil) != (ips[0].IP.To4() == nil) {
			family = &families[1]
		}
		if a := net.JoinHostPort(ip.String(), port); !slices.Contains(*family, a) {
			*family = append(*family, a)
		}
	}
	if ctx.Value(spreadKey{}) != nil {
		for _, f := range families {
			rand.Shuffle(len(f), func(i, j int) { f[i], f[j] = f[j], f[i] })
		}
	}
	// They alternate, so that a family that is unreachable costs one head start.
	var addrs []string
	for i := range len(ips) {
		for _, f := range families {
			if i < len(f) {
				addrs = append(addrs, f[i])
			}
		}
	}
	return addrs, nil
}
