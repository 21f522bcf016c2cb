package main

import (
	"context"
	"net"
)

func serveSocket(ctx context.Context, j job) ([]string, error) {
	l, err := net.Listen("tcp", loopback)
	if err != nil {
		return nil, err
	}
	return j.acceptBytes(ctx, l), nil
}

func (j job) acceptBytes(ctx context.Context, l net.Listener) (addrs []string) {
	go acceptAll(ctx, l.Accept, func(c net.Conn) error { return serveBytes(c, j.Spec) })
	return []string{l.Addr().String()}
}

func connectSocket(_ context.Context, j job) (measurer, error) {
	c, err := net.Dial("tcp", j.Server[0])
	if err != nil {
		return nil, err
	}
	return j.timing(newBytes(c, j.Spec)), nil
}
