//go:build linux

package pollers_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/mr"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

func must[T any](v T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return v
}

// Two queues exchange a message, and then one adds to a word that the other exposes.
func Example() {
	ctx := context.Background()
	dev := must(rdma.Open("soft0"))
	defer dev.Close()
	pd := must(dev.NewPD())
	defer pd.Close()
	memory := mr.NewAllocator(mr.AllocatorConfig{})
	defer memory.Close()
	poller := must(pollers.New(pollers.Config{}))
	defer poller.Close()

	a, b := must(poller.NewQueue(pd, rdma.QPConfig{})), must(poller.NewQueue(pd, rdma.QPConfig{}))
	if err := errors.Join(a.QP().Connect(b.QP().Endpoint()), b.QP().Connect(a.QP().Endpoint())); err != nil {
		panic(err)
	}

	out, in := must(memory.Register([]byte("hello"))), must(memory.Alloc(64))
	defer out.Free()
	defer in.Free()
	received := b.Recv(ctx, in)
	must(a.Send(ctx, out).Wait(ctx))
	fmt.Printf("%s\n", in.Bytes()[:must(received.Wait(ctx)).Bytes])

	counter := must(memory.Alloc(8))
	defer counter.Free()
	e := must(b.Expose(counter, mr.Atomic))
	defer e.Close()
	add := pollers.Request{Op: rdma.OpFetchAdd, Remote: mr.NewRemote(e.Addr, e.Len, e.RemoteKey, mr.Atomic), CompareAdd: 5}
	fmt.Println(must(a.Post(ctx, add).Wait(ctx)).Prev, must(a.Post(ctx, add).Wait(ctx)).Prev)
	// Output:
	// hello
	// 0 5
}
