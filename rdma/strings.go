package rdma

import (
	"fmt"
	"strings"
)

// nameOf looks a value up in the names of its type, which may have gaps.
func nameOf[T ~uint8](kind string, v T, names []string) string {
	if int(v) < len(names) && names[v] != "" {
		return names[v]
	}
	return fmt.Sprintf("%s(%d)", kind, uint8(v))
}

// namesOf joins the names of a value's bits, from the lowest.
func namesOf[T ~uint8 | ~uint32](v T, names ...string) string {
	var set []string
	for i, name := range names {
		if bit := T(1) << i; v&bit != 0 && name != "" {
			set, v = append(set, name), v&^bit
		}
	}
	if v != 0 {
		set = append(set, fmt.Sprintf("%#x", uint32(v)))
	}
	if len(set) == 0 {
		return "none"
	}
	return strings.Join(set, "|")
}

func (a Access) String() string {
	return namesOf(a, []string{"LocalWrite", "RemoteWrite", "RemoteRead", "RemoteAtomic", "WindowBind", 20: "RelaxedOrdering"}...)
}

func (f SendFlags) String() string { return namesOf(f, "Fence", "Signaled", "Solicited", "Inline") }

func (f CompletionFlags) String() string {
	return namesOf(f, "WithGRH", "WithImm", "", "WithInvalidate")
}

func (s PortState) String() string {
	return nameOf("PortState", s, []string{"", "down", "initializing", "armed", "active", "active (deferred)"})
}

func (l LinkLayer) String() string {
	return nameOf("LinkLayer", l, []string{"unspecified", "InfiniBand", "Ethernet"})
}

func (t GIDType) String() string {
	return nameOf("GIDType", t, []string{"InfiniBand", "RoCE v1", "RoCE v2"})
}

func (t QPType) String() string { return nameOf("QPType", t, []string{"RC", "UC", "UD", "DC", "DCT"}) }

func (s QPState) String() string {
	return nameOf("QPState", s, []string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQE", "ERROR"})
}

func (o Opcode) String() string {
	return nameOf("Opcode", o, []string{
		"write", "write with immediate", "send", "send with immediate", "read", "compare and swap",
		"fetch and add", "invalidate", "bind", "send with invalidate",
	})
}

func (o CompletionOp) String() string {
	return nameOf("CompletionOp", o, []string{
		"send", "write", "read", "compare and swap", "fetch and add", "bind", "invalidate",
		DidRecv: "receive", DidRecvWriteImm: "receive of a write with immediate",
	})
}

func (s Status) String() string {
	return nameOf("Status", s, []string{
		"success", "local length error", "local QP operation error", "local EE context operation error",
		"local protection error", "flushed", "window bind error", "bad response", "local access error",
		"remote invalid request", "remote access error", "remote operation error", "retries exceeded",
		"RNR retries exceeded", "local RDD violation", "remote invalid RD request", "remote aborted",
		"invalid EE context number", "invalid EE context state", "fatal error", "response timeout", "general error",
	})
}

func (t EventType) String() string {
	return nameOf("EventType", t, []string{
		"CQ error", "QP fatal error", "QP invalid request", "QP access error", "communication established",
		"send queue drained", "path migrated", "path migration error", "device fatal error", "port active",
		"port error", "LID changed", "P_Key table changed", "subnet manager changed", "SRQ error",
		"SRQ limit reached", "last request reached", "client reregistration", "GID table changed",
	})
}

func (e Event) String() string {
	switch {
	case e.QP != nil:
		return fmt.Sprintf("%v: %v", e.Type, e.QP)
	case e.CQ != nil:
		return fmt.Sprintf("%v: %v", e.Type, e.CQ)
	case e.SRQ != nil:
		return fmt.Sprintf("%v: %v", e.Type, e.SRQ)
	case e.Port != 0:
		return fmt.Sprintf("%v: port %d", e.Type, e.Port)
	}
	return e.Type.String()
}

func (c Completion) String() string {
	if c.Status != Success {
		return fmt.Sprintf("request %d on QP %d: %v", c.ID, c.QPN, c.Status)
	}
	return fmt.Sprintf("request %d on QP %d: %v, %d bytes", c.ID, c.QPN, c.Op, c.Bytes)
}

func (e GIDEntry) String() string { return fmt.Sprintf("%d: %v (%v)", e.Index, e.GID, e.Type) }

func (i DeviceInfo) String() string { return fmt.Sprintf("%s (GUID %016x)", i.Name, i.GUID) }

func (d *Device) String() string {
	if d.isZero() {
		return "no device"
	}
	return d.info.Name
}

func (pd *PD) String() string { return fmt.Sprintf("PD on %v", pd.Device()) }

func (ch *Channel) String() string {
	if ch.isZero() {
		return "no channel"
	}
	return fmt.Sprintf("completion channel on %v", ch.dev)
}

func (cq *CQ) String() string {
	if cq.isZero() {
		return "no CQ"
	}
	return fmt.Sprintf("CQ of %d entries on %v", cq.depth, cq.dev)
}

func (qp *QP) String() string {
	if qp.isZero() {
		return "no QP"
	}
	return fmt.Sprintf("%v QP %d on %v", qp.cfg.Type, qp.Number(), qp.pd.dev)
}

func (s *SRQ) String() string {
	if s.isZero() {
		return "no SRQ"
	}
	return fmt.Sprintf("SRQ of %d receives on %v", s.depth, s.pd.dev)
}

func (t *DCT) String() string {
	if t.inner().isZero() {
		return "no DCT"
	}
	return fmt.Sprintf("DCT %d on %v", t.Number(), t.qp.pd.dev)
}

// String leaves out the keys and the address, which do not belong in logs.
func (m *MR) String() string {
	if m.isZero() {
		return "no region"
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	return fmt.Sprintf("region of %d bytes on %v", m.len, m.pd.dev)
}

func (w *Window) String() string {
	if w.isZero() {
		return "no window"
	}
	return fmt.Sprintf("window on %v", w.pd.dev)
}

func (ah *AH) String() string {
	if ah.isZero() {
		return "no address handle"
	}
	return fmt.Sprintf("address handle on %v", ah.pd.dev)
}

func (l *CMListener) String() string { return fmt.Sprintf("rdma_cm listener on %v", l.Addr()) }

func (c *CMConn) String() string {
	return fmt.Sprintf("rdma_cm connection from %v to %v", c.LocalAddr(), c.RemoteAddr())
}
