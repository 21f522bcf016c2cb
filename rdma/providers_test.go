//go:build lab && linux && (amd64 || arm64) && !noverbs

package rdma_test

import (
	"testing"

	"github.com/ebitengine/purego"
)

// The library loads its providers once, and another thread or library can make it do so in a shortage.
func TestProvidersThatAShortageKeptOutAreLoaded(t *testing.T) {
	if !inChild(t) {
		return
	}
	library, err := purego.Dlopen("libibverbs.so.1", purego.RTLD_NOW)
	ok(t, err)
	var getDeviceList func(n *int32) uintptr
	purego.RegisterLibFunc(&getDeviceList, library, "ibv_get_device_list")
	var n int32
	withSpare(t, 1, func() { getDeviceList(&n) })
	getDeviceList(&n)
	equal(t, "the devices that the library finds by itself", n, 0)
	ok(t, findDevice())
	ok(t, openBest())
}
