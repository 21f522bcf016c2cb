package rdma

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// matches checks that a type's values are the driver's, where it names them, and that each
// has a name of its own. Package ibv checks one or the other against the C headers.
func matches[T interface {
	~uint8 | ~uint32
	fmt.Stringer
}, D ~uint8 | ~uint32](t *testing.T, values map[T]D,
) {
	t.Helper()
	seen := make(map[string]bool)
	for value, want := range values {
		name := value.String()
		if uint32(value) != uint32(want) || seen[name] || strings.HasSuffix(name, fmt.Sprintf("(%d)", want)) || strings.Contains(name, "0x") {
			t.Errorf("%T %d is named %q, and the driver's is %d", value, uint32(value), name, want)
		}
		seen[name] = true
	}
}

func TestConstantsAreTheDriversAndHaveNames(t *testing.T) {
	matches(t, map[QPType]driver.QPType{
		RC: driver.RC, UC: driver.UC, UD: driver.UD, DC: driver.DCInitiator, dcTarget: driver.DCTarget,
	})
	matches(t, map[QPState]driver.QPState{
		StateReset: driver.StateReset, StateInit: driver.StateInit, StateRTR: driver.StateRTR, StateRTS: driver.StateRTS,
		StateSQDrained: driver.StateSQDrained, StateSQError: driver.StateSQError, StateError: driver.StateError,
	})
	matches(t, map[PortState]driver.PortState{
		PortDown: 1, PortInit: 2, PortArmed: 3, PortActive: driver.PortActive,
		PortActiveDefer: 5,
	})
	matches(t, map[LinkLayer]driver.LinkLayer{
		LinkUnspecified: driver.LinkUnspecified, LinkInfiniBand: driver.LinkInfiniBand, LinkEthernet: driver.LinkEthernet,
	})
	matches(t, map[GIDType]driver.GIDType{
		GIDInfiniBand: 0, GIDRoCEv1: driver.GIDRoCEv1, GIDRoCEv2: driver.GIDRoCEv2,
	})
	matches(t, map[Access]driver.Access{
		LocalWrite: driver.LocalWrite, RemoteWrite: driver.RemoteWrite, RemoteRead: driver.RemoteRead,
		RemoteAtomic: driver.RemoteAtomic, WindowBind: driver.WindowBind, RelaxedOrdering: driver.RelaxedOrdering,
	})
	matches(t, map[EventType]driver.EventType{
		EventCQError: driver.EventCQError, EventQPFatal: driver.EventQPFatal, EventQPRequestError: driver.EventQPRequestError,
		EventQPAccessError: driver.EventQPAccessError, EventEstablished: 4,
		EventSQDrained: 5, EventPathMigrated: 6,
		EventPathMigrationError: 7, EventDeviceFatal: 8,
		EventPortActive: driver.EventPortActive, EventPortError: driver.EventPortError, EventLIDChange: driver.EventLIDChange,
		EventPKeyChange: driver.EventPKeyChange, EventSMChange: driver.EventSMChange, EventSRQError: 14,
		EventSRQLimit: driver.EventSRQLimit, EventLastRequestReached: driver.EventLastRequestReached,
		EventClientReregister: driver.EventClientReregister, EventGIDChange: driver.EventGIDChange,
	})
	matches(t, map[Opcode]driver.Opcode{
		OpWrite: driver.OpWrite, OpWriteImm: driver.OpWriteImm, OpSend: driver.OpSend, OpSendImm: driver.OpSendImm,
		OpRead: driver.OpRead, OpCompareAndSwap: driver.OpCompareAndSwap, OpFetchAdd: driver.OpFetchAdd,
		OpInvalidate: driver.OpInvalidate, OpBind: driver.OpBind, OpSendInvalidate: driver.OpSendInvalidate,
	})
	matches(t, map[SendFlags]driver.SendFlags{
		Fence: driver.Fence, Signaled: driver.Signaled, Solicited: driver.Solicited, Inline: driver.Inline,
	})
	matches(t, map[Status]driver.Status{
		Success: driver.Success, LocalLengthError: driver.LocalLengthError, LocalQPError: driver.LocalQPError,
		LocalProtectionError: driver.LocalProtectionError, Flushed: driver.Flushed,
		BindError: driver.BindError, BadResponse: 7, LocalAccessError: driver.LocalAccessError,
		RemoteInvalidRequest: driver.RemoteInvalidRequest, RemoteAccessError: driver.RemoteAccessError,
		RemoteOperationError: driver.RemoteOperationError, RetriesExceeded: driver.RetriesExceeded,
		RNRRetriesExceeded: driver.RNRRetriesExceeded,
		RemoteAborted:      16,
		FatalError:         19,
		ResponseTimeout:    20, GeneralError: 21,
	})
	matches(t, map[CompletionOp]driver.CompletionOp{
		DidSend: driver.DidSend, DidWrite: driver.DidWrite, DidRead: driver.DidRead,
		DidCompareAndSwap: driver.DidCompareAndSwap, DidFetchAdd: driver.DidFetchAdd, DidBind: driver.DidBind,
		DidInvalidate: driver.DidInvalidate, DidRecv: driver.DidRecv, DidRecvWriteImm: driver.DidRecvWriteImm,
	})
	matches(t, map[CompletionFlags]driver.CompletionFlags{
		WithGRH: driver.WithGRH, WithImm: driver.WithImm, WithInvalidate: driver.WithInvalidate,
	})
}

func TestText(t *testing.T) {
	for want, got := range map[string]string{
		"LocalWrite|RelaxedOrdering": (LocalWrite | RelaxedOrdering).String(),

		"none": Access(0).String(), "LocalWrite|RemoteRead|0x100": (LocalWrite | RemoteRead | 0x100).String(),
		"WithImm|WithInvalidate": (WithImm | WithInvalidate).String(),
		"Status(200)":            Status(200).String(), "PortState(0)": PortState(0).String(), "RTS": StateRTS.String(),
		"invalid EE context state":            Status(18).String(),
		"port error: port 2":                  Event{Type: EventPortError, Port: 2}.String(),
		"request 1 on QP 2: receive, 3 bytes": Completion{ID: 1, QPN: 2, Op: DidRecv, Bytes: 3}.String(),
		"request 1 on QP 2: flushed":          Completion{ID: 1, QPN: 2, Status: Flushed}.String(),
		"rdma: request on QP 2: RNR retries exceeded (the peer has posted no receive), vendor error 0x87": (&Completion{
			QPN: 2, Status: RNRRetriesExceeded, VendorError: 0x87,
		}).Err().Error(),
	} {
		if got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestTimerCodes(t *testing.T) {
	const µs = time.Microsecond
	for code, want := range map[uint8]time.Duration{
		0: 655_360 * µs, 1: 10 * µs, 2: 20 * µs, 3: 30 * µs, 5: 60 * µs, 12: 640 * µs, 13: 960 * µs, 31: 491_520 * µs,
	} {
		if driver.RNRTime(code) != want || driver.RNRCode(want) != code || driver.RNRCode(want-1) != code {
			t.Errorf("RNR code %d is %v, and %v is code %d", code, driver.RNRTime(code), want, driver.RNRCode(want))
		}
	}
	for d, want := range map[time.Duration]uint8{-1: 0, 1: 1, 67 * time.Millisecond: 14, 68 * time.Millisecond: 15, 1<<63 - 1: 31} {
		if got := driver.AckCode(d); got != want {
			t.Errorf("a timeout of %v is code %d, want %d", d, got, want)
		}
	}
}

const endpointText = "qpn=17,psn=16777215,lid=3,gid=::ffff:192.0.2.1,mtu=4096,reads=16"

func TestEndpointText(t *testing.T) {
	want := Endpoint{QPN: 17, PSN: max24, LID: 3, GID: gidOf("192.0.2.1"), MTU: 4096, MaxReadsServed: 16}
	if got := string(succeed(want.MarshalText())); got != endpointText {
		t.Errorf("got %s", got)
	}
	var e Endpoint
	if err := e.UnmarshalText([]byte(" " + endpointText + ",later=1\n")); err != nil || e != want {
		t.Errorf("got %v, %v", e, err)
	}
	for text, words := range map[string]string{
		endpointText + ",grh=2": "grh is", endpointText + ",pkeys=": "pkeys is", endpointText + ",pkeys=1:2:3:4:5:6:7:8:9": "pkeys is",
		"": "name=value", endpointText + ",qpn=1": `"qpn=1"`, "qpn=1": "psn is",
		strings.Replace(endpointText, "215", "216", 1):   "psn is",
		strings.Replace(endpointText, "=4096", "=-1", 1): "mtu is",
		strings.Replace(endpointText, "::", "", 1):       "gid is",
	} {
		wantError(t, e.UnmarshalText([]byte(text)), syscall.EINVAL, words)
		if e != want {
			t.Errorf("%q changed the endpoint to %v", text, e)
		}
	}
}

func TestEndpointTextOnInfiniBand(t *testing.T) {
	const text = endpointText + ",grh=1,pkeys=7fff:8001"
	var e Endpoint
	if err := e.UnmarshalText([]byte(text)); err != nil || !e.NeedsGRH || e.PKeys != [8]uint16{0x7fff, 0x8001} || e.String() != text {
		t.Errorf("got %v, %v", e, err)
	}
}

func FuzzEndpointText(f *testing.F) {
	f.Add([]byte(endpointText + ",grh=1,pkeys=7fff:8001"))
	f.Add([]byte(endpointText))
	f.Add([]byte("reads=0,mtu=0,gid=fe80::1%eth0,lid=0,psn=0,qpn=0"))
	f.Fuzz(func(t *testing.T, text []byte) {
		var first, second Endpoint
		if first.UnmarshalText(text) != nil {
			return
		}
		if err := second.UnmarshalText(succeed(first.MarshalText())); err != nil || first != second {
			t.Fatalf("%v came back as %v, %v", first, second, err)
		}
	})
}
