//go:build !linux || !(amd64 || arm64) || noverbs

package ibv

import (
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/driver"
)

var errLeftOut = fmt.Errorf("this program cannot use rdma-core: build it for Linux on amd64 or arm64, without the noverbs tag: %w",
	errors.ErrUnsupported)

// Load reports why kernel devices cannot be used.
func Load() error { return errLeftOut }

// Devices fails as Load does.
func Devices() ([]driver.Info, error) { return nil, errLeftOut }

// Open fails as Load does.
func Open(string) (driver.Device, error) { return nil, errLeftOut }

// NewCMID fails as Load does.
func NewCMID() (CMID, error) { return nil, errLeftOut }
