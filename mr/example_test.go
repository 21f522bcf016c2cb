//go:build linux

package mr_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/verbena-rdma/verbena/mr"
)

func Example() {
	a := mr.NewAllocator(mr.AllocatorConfig{})
	defer a.Close()

	region, err := a.Alloc(4096)
	if err != nil {
		log.Fatal(err)
	}
	copy(region.Bytes(), "header:payload")
	payload, err := region.Slice(7, 7)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", payload.Bytes())

	// Freeing an allocation makes every handle to it stale.
	fmt.Println(region.Free())
	fmt.Println(payload.Bytes() == nil, payload.Free())
	// Output:
	// payload
	// <nil>
	// true mr: region has been freed
}

func ExampleAllocator_Register() {
	a := mr.NewAllocator(mr.AllocatorConfig{})
	defer a.Close()

	buf := make([]byte, 5)
	region, err := a.Register(buf)
	if err != nil {
		log.Fatal(err)
	}
	copy(region.Bytes(), "hello") // or read into it from a peer

	// Free, then Settle: after that no device can touch buf.
	if err := errors.Join(region.Free(), region.Settle(context.Background())); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", buf)
	// Output: hello
}

func ExampleAllocatorConfig() {
	a := mr.NewAllocator(mr.AllocatorConfig{MaxMemory: 1 << 20})
	defer a.Close()

	all, err := a.Alloc(1 << 20)
	if err != nil {
		log.Fatal(err)
	}
	defer all.Free()

	_, err = a.Alloc(1)
	fmt.Println(errors.Is(err, mr.ErrNoMemory))
	fmt.Println(err)
	// Output:
	// true
	// mr: out of memory: MaxMemory (1048576 bytes) has no room left; free some regions, or raise it
}

func ExampleNewRemote() {
	// A C program has sent the address, size and rkey of its buffer.
	table := mr.NewRemote(0x7f0000001000, 4096, 0x1234, mr.Read|mr.Write)

	row, err := table.Slice(128, 64)
	fmt.Println(row.Len(), row.Access(), err)

	_, err = table.Slice(4090, 64)
	fmt.Println(errors.Is(err, mr.ErrOutOfRange))
	// Output:
	// 64 Read|Write <nil>
	// true
}
