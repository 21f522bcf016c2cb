package rdma_test

import (
	"cmp"
	"os"
	"testing"

	"github.com/verbena-rdma/verbena/rdma"
)

// Queues of one page each land on every mapping offset, the one that siw refuses too.
func TestManySmallQueues(t *testing.T) {
	dev, err := rdma.Open(cmp.Or(os.Getenv("VERBENA_TEST_DEVICE"), "soft0"))
	if err != nil {
		t.Fatal(err)
	}
	defer dev.Close()
	for i := range 200 {
		cq, err := dev.NewCQ(rdma.CQConfig{Depth: 1})
		if err != nil {
			t.Fatalf("queue %d: %v", i, err)
		}
		defer cq.Close()
	}
}
