package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"strconv"
	"syscall"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

// rdma-core's programs swap addresses over TCP as fixed-width C strings. The
// client sends its own, the server connects and answers, and the client confirms.
const (
	addressFormat = "%04x:%06x:%06x:%x\x00"
	addressSize   = 4 + 1 + 6 + 1 + 6 + 1 + 32 + 1
	confirmation  = "done\x00"

	// startupGrace lets a script start the server and the client together.
	startupGrace = time.Second
	// minSetup is how long the swap may take, however short the timeout of a round.
	minSetup = 5 * time.Second
)

type address rdma.Endpoint

func (a address) String() string {
	return fmt.Sprintf("LID 0x%04x, QPN 0x%06x, PSN 0x%06x, GID %v", a.LID, a.QPN, a.PSN, a.GID)
}

func (a address) encode() string { return fmt.Sprintf(addressFormat, a.LID, a.QPN, a.PSN, a.GID[:]) }

func readAddress(r io.Reader) (a address, err error) {
	var text [addressSize]byte
	if _, err := io.ReadFull(r, text[:]); err != nil {
		return a, fmt.Errorf("the peer sent no address, so look at its output: %w", err)
	}
	var gid []byte
	_, err = fmt.Sscanf(string(text[:]), addressFormat, &a.LID, &a.QPN, &a.PSN, &gid)
	if err != nil || copy(a.GID[:], gid) != len(a.GID) {
		return a, fmt.Errorf("the peer is not a pingpong program: it sent %q", text[:])
	}
	return a, nil
}

// meet returns a socket to the other end.
func (o *pingpongOptions) meet(ctx context.Context, out io.Writer) (net.Conn, error) {
	addr := net.JoinHostPort(o.host, strconv.Itoa(o.tcpPort))
	if o.host != "" {
		return o.dial(ctx, addr)
	}
	l, err := net.Listen("tcp", addr)
	if err != nil {
		return nil, fmt.Errorf("%w; choose another port with -p", err)
	}
	defer l.Close()
	defer context.AfterFunc(ctx, func() { _ = l.Close() })()
	fmt.Fprintf(out, "  listening on %v\n", l.Addr())
	return l.Accept()
}

func (o *pingpongOptions) dial(ctx context.Context, addr string) (net.Conn, error) {
	dialer := net.Dialer{Timeout: max(o.timeout, minSetup)}
	for start := time.Now(); ; time.Sleep(startupGrace / 20) {
		socket, err := dialer.DialContext(ctx, "tcp", addr)
		if err == nil {
			return socket, nil
		}
		if !errors.Is(err, syscall.ECONNREFUSED) || time.Since(start) > startupGrace {
			return nil, fmt.Errorf("%w; start the server there first, with the same -p", err)
		}
	}
}

// swapAddresses calls connect before the client can send anything.
func (o *pingpongOptions) swapAddresses(socket net.Conn, local address, connect func(address) error) (peer address, err error) {
	if err := socket.SetDeadline(time.Now().Add(max(o.timeout, minSetup))); err != nil {
		return peer, err
	}
	isClient, answer := o.host != "", local.encode()
	if isClient {
		if _, err := io.WriteString(socket, answer); err != nil {
			return peer, err
		}
		answer = confirmation
	}
	if peer, err = readAddress(socket); err != nil {
		return peer, err
	}
	if err := connect(peer); err != nil {
		return peer, err
	}
	if _, err := io.WriteString(socket, answer); err != nil || isClient {
		return peer, err
	}
	if _, err := io.ReadFull(socket, make([]byte, len(confirmation))); err != nil {
		return peer, fmt.Errorf("the client did not take this address, so look at its output: %w", err)
	}
	return peer, nil
}

// linger keeps the queue pair until the peer has finished too, since its last
// send may still need an acknowledgement. A C peer has long closed its socket.
func (o *pingpongOptions) linger(socket net.Conn) {
	if tcp, ok := socket.(*net.TCPConn); ok && tcp.SetDeadline(time.Now().Add(o.timeout)) == nil && tcp.CloseWrite() == nil {
		_, _ = io.Copy(io.Discard, tcp)
	}
}
