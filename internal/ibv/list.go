//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	deviceFiles     = "/dev/infiniband"
	providerConfigs = "/etc/libibverbs.d"
)

var listing struct {
	sync.Mutex      // a provider adds itself to the library's list without a lock
	succeeded  bool // so the library has made its one attempt to load the providers
}

// withDevices lends use the library's list of devices.
func withDevices(use func([]*cDevice) error) error {
	if err := Load(); err != nil {
		return err
	}
	list, err := completeList()
	if err != nil {
		return err
	}
	defer freeList(list)
	return use(list)
}

// completeList is getList, but never lacks a device because of a shortage, past or present.
func completeList() ([]*cDevice, error) {
	want, err := countDeviceFiles()
	if err != nil {
		return nil, err
	}
	listing.Lock()
	defer listing.Unlock()
	if want > 0 && !listing.succeeded {
		if err := checkSpare(); err != nil {
			return nil, err
		}
	}
	list, err := getList()
	if err == nil && len(list) < want {
		freeList(list)
		if err := loadProviders(); err != nil {
			return nil, err
		}
		list, err = getList()
	}
	listing.succeeded = listing.succeeded || len(list) > 0
	return list, orShortage(err)
}

func getList() ([]*cDevice, error) {
	var n int32
	list, err := create(verbs.getDeviceList, uintptr(unsafe.Pointer(&n)))
	if errors.Is(err, syscall.ENOSYS) { // the kernel has no RDMA module loaded
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return unsafe.Slice(at[*cDevice](list), n), nil
}

func freeList(list []*cDevice) {
	if list != nil {
		call(verbs.freeDeviceList, addressOf(unsafe.SliceData(list)))
	}
}

func countDeviceFiles() (n int, err error) {
	files, err := os.ReadDir(deviceFiles)
	for _, f := range files {
		if strings.HasPrefix(f.Name(), "uverbs") {
			n++
		}
	}
	return n, explainShortage(err)
}

// loadProviders loads the configured providers that lie beside libibverbs. The
// library tries that only once, perhaps while another thread held the last descriptor.
func loadProviders() error {
	if err := checkSpare(); err != nil {
		return err
	}
	var info struct { // Dl_info
		path *byte
		_    [3]uintptr
	}
	if cInt(call(libc.dladdr, verbs.getDeviceList, uintptr(unsafe.Pointer(&info)))) == 0 {
		return nil
	}
	dir := filepath.Join(filepath.Dir(unix.BytePtrToString(info.path)), "libibverbs")
	files, err := os.ReadDir(dir)
	if err != nil {
		return explainShortage(err)
	}
	for _, f := range files {
		name, _, _ := strings.Cut(strings.TrimPrefix(f.Name(), "lib"), "-rdmav")
		if unix.Access(filepath.Join(providerConfigs, name+".driver"), unix.R_OK) != nil {
			continue
		}
		if _, err := dlopen(filepath.Join(dir, f.Name())); IsShortage(err) {
			return err
		}
	}
	return nil
}
