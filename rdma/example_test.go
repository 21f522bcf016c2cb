//go:build linux

package rdma_test

import (
	"context"
	"fmt"
	"log"
	"net/netip"

	"github.com/verbena-rdma/verbena/rdma"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// await sleeps until cq has a completion.
func await(ctx context.Context, cq *rdma.CQ, ch *rdma.Channel) (rdma.Completion, error) {
	var got [1]rdma.Completion
	for {
		// Arming comes first, or a completion could slip in before the sleep.
		if err := cq.Arm(); err != nil {
			return got[0], err
		}
		if n, err := cq.Poll(got[:]); err != nil {
			return got[0], err
		} else if n == 1 {
			return got[0], got[0].Err()
		}
		if _, err := ch.Wait(ctx); err != nil {
			return got[0], err
		}
	}
}

// Two queue pairs connect, and one sends the other a message.
func Example() {
	dev := must(rdma.Open("soft0")) // "" takes the best device
	defer dev.Close()
	pd := must(dev.NewPD())
	defer pd.Close()
	ch := must(dev.NewChannel())
	defer ch.Close()
	cq := must(dev.NewCQ(rdma.CQConfig{Channel: ch}))
	defer cq.Close()

	sender := must(pd.NewQP(rdma.QPConfig{SendCQ: cq}))
	defer sender.Close()
	receiver := must(pd.NewQP(rdma.QPConfig{RecvCQ: cq}))
	defer receiver.Close()
	if err := sender.Connect(receiver.Endpoint()); err != nil {
		log.Fatal(err)
	}
	if err := receiver.Connect(sender.Endpoint()); err != nil {
		log.Fatal(err)
	}

	buf := make([]byte, 128)
	region := must(pd.Register(buf, rdma.LocalWrite))
	defer region.Close()
	out, in := must(region.SGE(0, copy(buf, "hello"))), must(region.SGE(64, 64))
	must(receiver.PostRecv([]rdma.RecvRequest{{SGEs: []rdma.SGE{in}}}))
	must(sender.PostSend([]rdma.SendRequest{{Op: rdma.OpSend, SGEs: []rdma.SGE{out}}}))

	c := must(await(context.Background(), cq, ch))
	fmt.Printf("%v: %s\n", c.Op, buf[64:][:c.Bytes])
	// Output: receive: hello
}

// A UD queue pair names a peer in each request. This one sends to itself.
func ExamplePD_NewAH() {
	dev := must(rdma.Open("soft0"))
	defer dev.Close()
	pd := must(dev.NewPD())
	defer pd.Close()
	ch := must(dev.NewChannel())
	defer ch.Close()
	cq := must(dev.NewCQ(rdma.CQConfig{Channel: ch}))
	defer cq.Close()
	qp := must(pd.NewQP(rdma.QPConfig{Type: rdma.UD, SendCQ: cq, QKey: 42}))
	defer qp.Close()
	if err := qp.Connect(rdma.Endpoint{}); err != nil {
		log.Fatal(err)
	}

	peer := qp.Endpoint()
	ah := must(pd.NewAH(qp.PathTo(peer)))
	defer ah.Close()
	region := must(pd.Register(make([]byte, rdma.GRHSize), rdma.LocalWrite))
	defer region.Close()
	must(qp.PostRecv([]rdma.RecvRequest{{SGEs: []rdma.SGE{must(region.SGE(0, rdma.GRHSize))}}}))
	must(qp.PostSend([]rdma.SendRequest{{Op: rdma.OpSendImm, Imm: 7, To: &rdma.Destination{AH: ah, QPN: peer.QPN, QKey: 42}}}))

	c := must(await(context.Background(), cq, ch))
	fmt.Println(c.Imm, c.Bytes-rdma.GRHSize)
	// Output: 7 0
}

func ExampleFind() {
	for _, info := range must(rdma.Find(rdma.Filter{Name: "soft0", Port: 1})) {
		fmt.Println(info.Name, info.Software)
	}
	// Output: soft0 true
}

func ExampleEndpoint_UnmarshalText() {
	var peer rdma.Endpoint
	if err := peer.UnmarshalText([]byte("qpn=17,psn=5,lid=0,gid=::ffff:192.0.2.1,mtu=4096,reads=16")); err != nil {
		log.Fatal(err)
	}
	fmt.Println(peer.QPN, peer.GID.Addr())
	// Output: 17 192.0.2.1
}

// The connection manager picks the device, so the queue pair is made after the address is resolved.
func ExampleResolveCM() {
	ctx := context.Background()
	conn := must(rdma.ResolveCM(ctx, netip.Addr{}, netip.MustParseAddrPort("192.0.2.2:7174")))
	defer conn.Close()
	dev := must(rdma.Open(conn.DeviceName()))
	defer dev.Close()
	pd := must(dev.NewPD())
	defer pd.Close()
	cq := must(dev.NewCQ(rdma.CQConfig{}))
	defer cq.Close()
	qp := must(pd.NewQP(rdma.QPConfig{SendCQ: cq}))
	defer qp.Close()

	if err := conn.Connect(ctx, qp, []byte("hello")); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("accepted with %q\n", conn.PrivateData())
}
