//go:build linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"

	"github.com/ebitengine/purego"
)

// library says how to load one shared library.
type library struct {
	soname, variable string
	packages         string // that hold it
	required         []symbol
	optional         []symbol // left 0 if absent
}

type symbol struct {
	name string
	addr *uintptr
}

// untilSuccess is sync.OnceValue that remembers no failure: a shortage passes, and
// a library may be installed.
func untilSuccess(try func() error) func() error {
	var mu sync.Mutex
	var done bool
	return func() (err error) {
		mu.Lock()
		defer mu.Unlock()
		if !done {
			err = try()
			done = err == nil
		}
		return err
	}
}

func dlopen(path string) (uintptr, error) {
	runtime.LockOSThread() // dlerror is the thread's
	defer runtime.UnlockOSThread()
	handle, err := purego.Dlopen(path, purego.RTLD_NOW|purego.RTLD_LOCAL)
	if err != nil {
		return 0, cmp.Or(linkerShortage(err), err)
	}
	return handle, nil
}

func (l library) load() error {
	runtime.LockOSThread() // dlerror is the thread's
	defer runtime.UnlockOSThread()
	path := cmp.Or(os.Getenv(l.variable), l.soname)
	var handle uintptr
	err := checkSpare() // glibc never again reads an ld.so.cache that it once failed to open
	if err == nil {
		handle, err = dlopen(path)
	}
	switch {
	case IsShortage(err):
		return fmt.Errorf("cannot load %s now: %w", l.soname, err)
	case err != nil:
		return fmt.Errorf("cannot load %s (%w); install %s, or set %s to its path: %w",
			l.soname, err, l.packages, l.variable, errors.ErrUnsupported)
	}
	for _, s := range l.required {
		if *s.addr, err = purego.Dlsym(handle, s.name); err != nil {
			_ = purego.Dlclose(handle) // or a newer version could not take its place
			return fmt.Errorf("%s has no symbol %s; install a newer version of %s: %w",
				path, s.name, l.packages, errors.ErrUnsupported)
		}
	}
	for _, s := range l.optional {
		if addr, err := purego.Dlsym(handle, s.name); err == nil {
			*s.addr = addr
		}
	}
	return nil
}

var libc struct {
	errnoLocation, calloc, free, dladdr uintptr
	open, close, poll                   uintptr
}

func loadLibc() (err error) {
	for _, s := range []symbol{
		{"__errno_location", &libc.errnoLocation}, {"calloc", &libc.calloc}, {"free", &libc.free}, {"dladdr", &libc.dladdr},
		{"open", &libc.open}, {"close", &libc.close}, {"poll", &libc.poll},
	} {
		if *s.addr, err = purego.Dlsym(purego.RTLD_DEFAULT, s.name); err != nil {
			return fmt.Errorf("the C library has no symbol %s: %w", s.name, errors.ErrUnsupported)
		}
	}
	return nil
}

var verbs struct {
	getDeviceList, freeDeviceList, getDeviceGUID, openDevice, closeDevice uintptr
	queryDevice, queryPort, queryGID, queryGIDEx, queryGIDTable           uintptr
	getAsyncEvent, ackAsyncEvent, forkInit, isForkInitialized             uintptr
	allocPD, deallocPD, regMR, deregMR, createAH, destroyAH               uintptr
	createChannel, destroyChannel, getCQEvent, ackCQEvents                uintptr
	createCQ, destroyCQ, createSRQ, modifySRQ, destroySRQ                 uintptr
	createQP, modifyQP, queryQP, destroyQP, qpToQPEx                      uintptr
	dontFork, doFork, regMROptional, regDMABuf                            uintptr

	forgiveEIO uintptr // a bool
}

var libibverbs = library{
	soname: "libibverbs.so.1", variable: "VERBENA_LIBIBVERBS",
	packages: "rdma-core (on Debian and Ubuntu: libibverbs1 and ibverbs-providers)",
	required: []symbol{
		{"ibv_get_device_list", &verbs.getDeviceList},
		{"ibv_free_device_list", &verbs.freeDeviceList},
		{"ibv_get_device_guid", &verbs.getDeviceGUID},
		{"ibv_open_device", &verbs.openDevice},
		{"ibv_close_device", &verbs.closeDevice},
		{"ibv_query_device", &verbs.queryDevice},
		{"ibv_query_port", &verbs.queryPort},
		{"ibv_query_gid", &verbs.queryGID},
		{"ibv_get_async_event", &verbs.getAsyncEvent},
		{"ibv_ack_async_event", &verbs.ackAsyncEvent},
		{"ibv_fork_init", &verbs.forkInit},
		{"ibv_dontfork_range", &verbs.dontFork},
		{"ibv_dofork_range", &verbs.doFork},
		{"ibv_alloc_pd", &verbs.allocPD},
		{"ibv_dealloc_pd", &verbs.deallocPD},
		{"ibv_reg_mr", &verbs.regMR},
		{"ibv_dereg_mr", &verbs.deregMR},
		{"ibv_create_ah", &verbs.createAH},
		{"ibv_destroy_ah", &verbs.destroyAH},
		{"ibv_create_comp_channel", &verbs.createChannel},
		{"ibv_destroy_comp_channel", &verbs.destroyChannel},
		{"ibv_get_cq_event", &verbs.getCQEvent},
		{"ibv_ack_cq_events", &verbs.ackCQEvents},
		{"ibv_create_cq", &verbs.createCQ},
		{"ibv_destroy_cq", &verbs.destroyCQ},
		{"ibv_create_srq", &verbs.createSRQ},
		{"ibv_modify_srq", &verbs.modifySRQ},
		{"ibv_destroy_srq", &verbs.destroySRQ},
		{"ibv_create_qp", &verbs.createQP},
		{"ibv_modify_qp", &verbs.modifyQP},
		{"ibv_query_qp", &verbs.queryQP},
		{"ibv_destroy_qp", &verbs.destroyQP},
	},
	optional: []symbol{
		{"_ibv_query_gid_ex", &verbs.queryGIDEx},
		{"_ibv_query_gid_table", &verbs.queryGIDTable},
		{"ibv_is_fork_initialized", &verbs.isForkInitialized},
		{"verbs_allow_disassociate_destroy", &verbs.forgiveEIO},
		{"ibv_reg_mr_iova2", &verbs.regMROptional},
		{"ibv_reg_dmabuf_mr", &verbs.regDMABuf},
		{"ibv_qp_to_qp_ex", &verbs.qpToQPEx},
	},
}

var loadVerbs = untilSuccess(func() error {
	if err := errors.Join(loadLibc(), libibverbs.load()); err != nil {
		return err
	}
	return initFork()
})

// Load loads libibverbs unless it is loaded, and reports why kernel devices cannot be used now.
func Load() error { return loadVerbs() }
