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
	go acceptAll(ctx, l.Accept, func(c net.Conn) error { return serveBytes(c, j.Spec) })
	return []string{l.Addr().String()}, nil
}

func connectSocket(_ context.Context, j job) (measurer, error) {
	c, err := net.Dial("tcp", j.Server[0])
	if err != nil {
		return nil, err
	}
	return j.timing(newBytes(c, j.Spec)), nil
}
