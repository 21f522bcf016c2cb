// Command verbs is RDMA from first principles. Two goroutines, each with its own
// PD, CQ and QP, swap endpoints, step through the states and exchange a message.
//
// It runs on any Linux machine: with no RDMA card it uses soft0. With -listen and
// -dial the two ends are two processes.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"time"

	"github.com/verbena-rdma/verbena/rdma"
)

const (
	patience    = 10 * time.Second
	messageSize = 64
)

func main() {
	device := flag.String("d", "", "the `device` (default: the best active one)")
	listen := flag.String("listen", "", "run one end, and wait for the other at this `address`")
	dial := flag.String("dial", "", "run one end, against the one at this `address`")
	flag.Parse()
	if flag.NArg() > 0 || *listen != "" && *dial != "" {
		flag.Usage()
		os.Exit(2)
	}
	if err := run(*device, *listen, *dial); err != nil {
		fmt.Fprintln(os.Stderr, "verbs:", err)
		os.Exit(1)
	}
}

func run(device, listen, dial string) error {
	dev, err := rdma.Open(device)
	if err != nil {
		return err
	}
	defer dev.Close()
	fmt.Println("device", dev)

	if dial != "" {
		socket, err := net.DialTimeout("tcp", dial, patience)
		if err != nil {
			return err
		}
		return converse(dev, "client", socket)
	}
	if listen != "" {
		l, err := net.Listen("tcp", listen)
		if err != nil {
			return err
		}
		defer l.Close()
		fmt.Println("listening on", l.Addr())
		socket, err := l.Accept()
		if err != nil {
			return err
		}
		return converse(dev, "server", socket)
	}
	near, far := net.Pipe()
	served := make(chan error)
	go func() { served <- converse(dev, "server", far) }()
	return errors.Join(converse(dev, "client", near), <-served)
}

// converse is one end. The socket carries endpoints; the message goes by RDMA.
func converse(dev *rdma.Device, name string, socket net.Conn) error {
	defer socket.Close()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	context.AfterFunc(ctx, func() { _ = socket.Close() })

	pd, err := dev.NewPD()
	if err != nil {
		return err
	}
	defer pd.Close()
	channel, err := dev.NewChannel()
	if err != nil {
		return err
	}
	defer channel.Close()
	cq, err := dev.NewCQ(rdma.CQConfig{Depth: 2, Channel: channel})
	if err != nil {
		return err
	}
	defer cq.Close()
	buf := make([]byte, 2*messageSize)
	inbox, outbox := buf[:messageSize], buf[messageSize:]
	region, err := pd.Register(buf, rdma.LocalWrite)
	if err != nil {
		return err
	}
	defer region.Close()
	qp, err := pd.NewQP(rdma.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1})
	if err != nil {
		return err
	}
	defer qp.Close()

	in, inErr := region.SGE(0, len(inbox))
	out, outErr := region.SGE(len(inbox), copy(outbox, "hello from the "+name))
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	if err := connect(name, qp, socket, in); err != nil {
		return err
	}
	if _, err := qp.PostSend([]rdma.SendRequest{{Op: rdma.OpSend, SGEs: []rdma.SGE{out}, Flags: rdma.Signaled}}); err != nil {
		return err
	}
	for range 2 { // the send and the receive, in either order
		done, err := nextCompletion(ctx, cq, channel)
		if err != nil {
			return err
		}
		if done.Op == rdma.DidRecv {
			fmt.Printf("%s: received %q\n", name, inbox[:done.Bytes])
		}
	}
	_, err = swap(socket, "done") // the peer's send needs this queue pair until it is acknowledged
	return err
}

// connect takes the three steps that qp.Connect takes in one call.
func connect(name string, qp *rdma.QP, socket net.Conn, inbox rdma.SGE) error {
	if err := qp.Init(rdma.InitAttr{}); err != nil {
		return err
	}
	if _, err := qp.PostRecv([]rdma.RecvRequest{{SGEs: []rdma.SGE{inbox}}}); err != nil {
		return err
	}
	local := qp.Endpoint()
	text, err := swap(socket, local.String())
	if err != nil {
		return err
	}
	var peer rdma.Endpoint
	if err := peer.UnmarshalText([]byte(text)); err != nil {
		return err
	}
	rtr := rdma.RTRAttr{Path: qp.PathTo(peer), MTU: min(local.MTU, peer.MTU), DestQPN: peer.QPN, RecvPSN: peer.PSN}
	if err := qp.ReadyToReceive(rtr); err != nil {
		return err
	}
	if err := qp.ReadyToSend(rdma.RTSAttr{}); err != nil {
		return err
	}
	fmt.Printf("%s: QP %d went through INIT, RTR and RTS, to %v\n", name, qp.Number(), peer)
	_, err = swap(socket, "ready") // nothing may be sent before the peer can receive
	return err
}

// swap gives the peer one word, and takes one from it.
func swap(socket net.Conn, mine string) (theirs string, err error) {
	sent := make(chan error, 1)
	go func() {
		_, err := fmt.Fprintln(socket, mine)
		sent <- err
	}()
	if _, err := fmt.Fscanln(socket, &theirs); err != nil {
		return "", fmt.Errorf("the peer has gone or is silent: %w", err)
	}
	return theirs, <-sent
}

// nextCompletion arms before it polls, since arming ignores what has already arrived.
func nextCompletion(ctx context.Context, cq *rdma.CQ, channel *rdma.Channel) (rdma.Completion, error) {
	var done [1]rdma.Completion
	for {
		if err := cq.Arm(); err != nil {
			return done[0], err
		}
		if n, err := cq.Poll(done[:]); err != nil {
			return done[0], err
		} else if n == 1 {
			return done[0], done[0].Err()
		}
		if _, err := channel.Wait(ctx); err != nil {
			return done[0], fmt.Errorf("waiting for the peer's message: %w", err)
		}
	}
}
