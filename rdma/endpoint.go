package rdma

import (
	"fmt"
	"math"
	"net/netip"
	"strconv"
	"strings"
)

// Endpoint is what a peer must know to reach a queue pair. Send it by any means.
type Endpoint struct {
	QPN, PSN       uint32
	LID            uint16
	GID            GID
	MTU            int // in bytes; 0: unknown, taken to be the same as the other side's
	MaxReadsServed int // reads and atomics that it serves at once; 0: unknown, taken to be 1

	// NeedsGRH asks for a global header even within an InfiniBand subnet.
	NeedsGRH bool
	// PKeys are the first InfiniBand partitions that it can join, and then zeros; none: unknown.
	PKeys [endpointPKeys]uint16
}

const endpointPKeys = 8

// max24 is the largest queue pair number, and the largest packet sequence number.
const max24 = 1<<24 - 1

func (e Endpoint) String() string {
	text := fmt.Appendf(nil, "qpn=%d,psn=%d,lid=%d,gid=%v,mtu=%d,reads=%d", e.QPN, e.PSN, e.LID, e.GID, e.MTU, e.MaxReadsServed)
	if e.NeedsGRH {
		text = append(text, ",grh=1"...)
	}
	before := ",pkeys="
	for _, key := range e.PKeys {
		if key != 0 {
			text, before = fmt.Appendf(text, "%s%04x", before, key), ":"
		}
	}
	return string(text)
}

// MarshalText gives one word, such as
// "qpn=17,psn=5,lid=0,gid=::ffff:192.0.2.1,mtu=4096,reads=16". On InfiniBand it may
// go on, as in ",grh=1,pkeys=7fff:8001".
func (e Endpoint) MarshalText() ([]byte, error) { return []byte(e.String()), nil }

// UnmarshalText reads what MarshalText wrote. It ignores surrounding space and
// fields that it does not know, and leaves e alone if it fails.
func (e *Endpoint) UnmarshalText(text []byte) error {
	parsed, err := parseEndpoint(strings.TrimSpace(string(text)))
	if err != nil {
		return &OpError{Op: "parse endpoint", Err: err}
	}
	*e = parsed
	return nil
}

func parseEndpoint(text string) (Endpoint, error) {
	fields := make(map[string]string)
	for field := range strings.SplitSeq(text, ",") {
		name, value, ok := strings.Cut(field, "=")
		if _, repeated := fields[name]; !ok || repeated {
			return Endpoint{}, invalid("%.40q is not a new name=value field", field)
		}
		fields[name] = value
	}
	var err error
	number := func(name string, limit uint64) uint64 {
		n, bad := strconv.ParseUint(fields[name], 10, 64)
		if err == nil && (bad != nil || n > limit) {
			err = invalid("%s is %.40q, not a number from 0 to %d", name, fields[name], limit)
		}
		return n
	}
	e := Endpoint{
		QPN: uint32(number("qpn", max24)), PSN: uint32(number("psn", max24)), LID: uint16(number("lid", math.MaxUint16)),
		MTU: int(number("mtu", maxMTU)), MaxReadsServed: int(number("reads", math.MaxUint8)),
	}
	addr, bad := netip.ParseAddr(fields["gid"])
	if err == nil && bad != nil {
		err = invalid("gid is %.60q, not an address", fields["gid"])
	}
	e.GID = addr.As16()
	if _, given := fields["grh"]; given {
		e.NeedsGRH = number("grh", 1) == 1
	}
	if list, given := fields["pkeys"]; given && err == nil {
		e.PKeys, err = parsePKeys(list)
	}
	return e, err
}

func parsePKeys(list string) (keys [endpointPKeys]uint16, err error) {
	for i, word := range strings.SplitN(list, ":", len(keys)) {
		key, bad := strconv.ParseUint(word, 16, 16)
		if bad != nil || key == 0 {
			return keys, invalid("pkeys is %.60q, not up to %d hexadecimal keys with colons between", list, len(keys))
		}
		keys[i] = uint16(key)
	}
	return keys, nil
}
