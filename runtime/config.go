package runtime

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/verbena-rdma/verbena/internal/conn"
	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/handshake"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/pollers"
	"github.com/verbena-rdma/verbena/rdma"
)

// Transport is a way to carry a connection.
type Transport string

// The transports, best first.
const (
	Verbs Transport = "verbs" // an RDMA device of the kernel's
	SHM   Transport = "shm"   // shared memory, for the same user on the same host
	TCP   Transport = "tcp"   // the dialled socket itself
)

// Config holds a runtime's settings. Its zero value works.
type Config struct {
	// Transports are those allowed, best first; the dialler's order decides.
	// If it is empty, $VERBENA_TRANSPORTS ("shm,tcp") is used, or else all three.
	// RDMA traffic bypasses TLS, so on a TLS socket Verbs is used only if this
	// field itself names it.
	Transports []Transport
	// Device is the RDMA device for Verbs, as "mlx5_0" or, with a port, "mlx5_0:2".
	// If it is "", $VERBENA_DEVICE is used, or else one is chosen for each connection.
	Device string
	// GIDIndex is the local GID's place in the port's table. If it is nil,
	// $VERBENA_GID_INDEX is used, or else one is chosen for each connection.
	GIDIndex *int
	// TrafficClass marks RoCE packets: it is the DSCP times four.
	TrafficClass uint8
	// ServiceLevel, from 0 to 15, selects the InfiniBand lane or Ethernet priority.
	ServiceLevel uint8
	// Poll says how much a waiting call polls before it sleeps.
	Poll pollers.Mode
	// MaxMessageSize is 64 MiB if 0. A connection uses the smaller side's.
	MaxMessageSize int
	// MaxMemory bounds allocated regions and the messages that wait for Recv, as in
	// [mr.AllocatorConfig]. Each connection has 128 KiB of its own besides.
	MaxMemory int64
	// RemoteAllocLimit is what one peer may hold through AllocRemote. If it is 0, that is refused.
	RemoteAllocLimit int64
	// PeerTimeout is the silence after which a peer is lost: 10 s if 0, and at least 10 ms.
	// It is stretched, by up to a minute, while either process has so many runnable
	// goroutines that their turns take a good part of it.
	PeerTimeout time.Duration
	// Logger gets connection events, never messages. If it is nil, nothing is logged.
	Logger *zap.Logger
}

const (
	defaultMaxMessageSize = 64 << 20
	defaultPeerTimeout    = 10 * time.Second
	maxServiceLevel       = 15
)

var allTransports = []wire.Transport{wire.Verbs, wire.SHM, wire.TCP}

// resolve checks the settings, and fills them in from the environment and the defaults.
func (cfg *Config) resolve() (conn.Config, error) {
	out := conn.Config{
		TrafficClass: cfg.TrafficClass, ServiceLevel: cfg.ServiceLevel, Poll: engine.Mode(cfg.Poll),
		MaxMessageSize: cmp.Or(cfg.MaxMessageSize, defaultMaxMessageSize),
		MaxMemory:      cfg.MaxMemory, RemoteAllocLimit: cfg.RemoteAllocLimit,
		PeerTimeout: cmp.Or(cfg.PeerTimeout, defaultPeerTimeout), Log: cmp.Or(cfg.Logger, zap.NewNop()),
	}
	switch {
	case cfg.MaxMessageSize < 0:
		return out, errNegative("MaxMessageSize", int64(cfg.MaxMessageSize))
	case cfg.MaxMemory < 0:
		return out, errNegative("MaxMemory", cfg.MaxMemory)
	case cfg.RemoteAllocLimit < 0:
		return out, errNegative("RemoteAllocLimit", cfg.RemoteAllocLimit)
	case out.PeerTimeout < handshake.MinPeerTimeout:
		return out, fmt.Errorf("verbena: Config.PeerTimeout is %v; use at least %v, or 0 for %v", cfg.PeerTimeout, handshake.MinPeerTimeout, defaultPeerTimeout)
	case cfg.ServiceLevel > maxServiceLevel:
		return out, fmt.Errorf("verbena: Config.ServiceLevel is %d; use 0 to %d", cfg.ServiceLevel, maxServiceLevel)
	}
	for _, step := range [...]func(*conn.Config) error{cfg.resolveTransports, cfg.resolveGID, cfg.resolveDevice} {
		if err := step(&out); err != nil {
			return out, fmt.Errorf("verbena: %w", err)
		}
	}
	return out, nil
}

func errNegative(field string, value int64) error {
	return fmt.Errorf("verbena: Config.%s is negative (%d); use a positive size, or 0 for the default", field, value)
}

func (cfg *Config) resolveTransports(out *conn.Config) error {
	names, source := cfg.Transports, "Config.Transports"
	if len(names) == 0 {
		source = "VERBENA_TRANSPORTS"
		for name := range strings.FieldsSeq(strings.ReplaceAll(os.Getenv(source), ",", " ")) {
			names = append(names, Transport(name))
		}
	}
	for _, name := range names {
		i := slices.IndexFunc(allTransports, func(t wire.Transport) bool {
			return strings.EqualFold(t.String(), strings.TrimSpace(string(name)))
		})
		if i < 0 {
			return fmt.Errorf("%s names the unknown transport %q; use verbs, shm or tcp", source, name)
		}
		if !slices.Contains(out.Transports, allTransports[i]) {
			out.Transports = append(out.Transports, allTransports[i])
		}
	}
	out.VerbsBypassesTLS = len(cfg.Transports) > 0
	if len(out.Transports) == 0 {
		out.Transports = slices.Clone(allTransports)
	}
	return nil
}

func (cfg *Config) resolveGID(out *conn.Config) error {
	index, source := 0, "Config.GIDIndex"
	if cfg.GIDIndex != nil {
		index = *cfg.GIDIndex
	} else {
		source = "VERBENA_GID_INDEX"
		text := strings.TrimSpace(os.Getenv(source))
		if text == "" {
			return nil
		}
		var err error
		if index, err = strconv.Atoi(text); err != nil {
			return fmt.Errorf("%s is %q; use a number that verbena devices -v lists, or leave it unset", source, text)
		}
	}
	if index < 0 || index > math.MaxUint8 {
		return fmt.Errorf("%s is %d; use 0 to %d, or leave it unset", source, index, math.MaxUint8)
	}
	out.GIDIndex = &index
	return nil
}

func (cfg *Config) resolveDevice(out *conn.Config) error {
	text, source := strings.TrimSpace(cfg.Device), "Config.Device"
	if text == "" {
		source = "VERBENA_DEVICE"
		text = strings.TrimSpace(os.Getenv(source))
	}
	onlyVerbs := slices.Equal(out.Transports, []wire.Transport{wire.Verbs})
	if text == "" {
		if !onlyVerbs {
			return nil
		}
		return errVerbsAlone(conn.CheckDevice())
	}
	name, port, hasPort := strings.Cut(text, ":")
	dev, err := rdma.Open(strings.TrimSpace(name))
	if err != nil {
		return fmt.Errorf("%s: %w", source, err)
	}
	defer dev.Close()
	if hasPort {
		ports := dev.Attr().Ports
		if out.Port, err = strconv.Atoi(strings.TrimSpace(port)); err != nil || out.Port < 1 || out.Port > ports {
			return fmt.Errorf("%s is %q, but the ports of %s are numbered from 1 to %d", source, text, dev.Info().Name, ports)
		}
	}
	switch {
	case !dev.Info().Software:
		out.Device = dev.Info().Name
	case onlyVerbs:
		return errVerbsAlone(fmt.Errorf("%s is the software device", source))
	default:
		out.Transports = slices.DeleteFunc(out.Transports, func(t wire.Transport) bool { return t == wire.Verbs })
	}
	return nil
}

func errVerbsAlone(why error) error {
	if why == nil {
		return nil
	}
	return fmt.Errorf("verbs is the only transport allowed, but %w; allow shm or tcp as well (%w)", why, errors.ErrUnsupported)
}
