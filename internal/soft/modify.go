package soft

import "github.com/verbena-rdma/verbena/internal/driver"

const (
	portAttrs     = driver.AttrPKeyIndex | driver.AttrPort
	peerAttrs     = driver.AttrPath | driver.AttrMTU | driver.AttrDestQPN | driver.AttrRecvPSN
	reliableAttrs = driver.AttrSendPSN | driver.AttrTimeout | driver.AttrRetries | driver.AttrRNRRetries | driver.AttrMaxReadsIssued
)

// The attributes that each step needs.
var (
	toInit = [...]driver.AttrMask{
		driver.RC:          portAttrs | driver.AttrAccess,
		driver.UC:          portAttrs | driver.AttrAccess,
		driver.UD:          portAttrs | driver.AttrQKey,
		driver.DCInitiator: portAttrs,
		driver.DCTarget:    portAttrs | driver.AttrAccess,
	}
	toRTR = [...]driver.AttrMask{
		driver.RC:          peerAttrs | driver.AttrMaxReadsServed | driver.AttrMinRNRTimer,
		driver.UC:          peerAttrs,
		driver.UD:          0,
		driver.DCInitiator: driver.AttrMTU,
		driver.DCTarget:    driver.AttrMinRNRTimer | driver.AttrPath | driver.AttrMTU,
	}
	toRTS = [...]driver.AttrMask{
		driver.RC:          reliableAttrs,
		driver.UC:          driver.AttrSendPSN,
		driver.UD:          driver.AttrSendPSN,
		driver.DCInitiator: reliableAttrs,
	}
)

// allows reports whether a change of state is one that package rdma makes, with just the attributes that it takes.
func allows(t driver.QPType, from, to driver.QPState, mask driver.AttrMask) bool {
	switch to {
	case driver.StateReset, driver.StateError:
		return mask == 0
	case driver.StateInit:
		return from == driver.StateReset && mask == toInit[t] || from == driver.StateInit && mask&^toInit[t] == 0
	case driver.StateRTR:
		return from == driver.StateInit && mask == toRTR[t]
	default:
		return to == driver.StateRTS && from == driver.StateRTR && t != driver.DCTarget && mask == toRTS[t]
	}
}

func pick[T any](mask, bit driver.AttrMask, dst *T, src T) {
	if mask&bit != 0 {
		*dst = src
	}
}

func merge(a driver.QPAttr, b *driver.QPAttr, mask driver.AttrMask) driver.QPAttr {
	pick(mask, driver.AttrState, &a.State, b.State)
	pick(mask, driver.AttrAccess, &a.Access, b.Access)
	pick(mask, driver.AttrPKeyIndex, &a.PKeyIndex, b.PKeyIndex)
	pick(mask, driver.AttrPort, &a.Port, b.Port)
	pick(mask, driver.AttrQKey, &a.QKey, b.QKey)
	pick(mask, driver.AttrPath, &a.Path, b.Path)
	pick(mask, driver.AttrMTU, &a.MTU, b.MTU)
	pick(mask, driver.AttrDestQPN, &a.DestQPN, b.DestQPN)
	pick(mask, driver.AttrRecvPSN, &a.RecvPSN, b.RecvPSN)
	pick(mask, driver.AttrSendPSN, &a.SendPSN, b.SendPSN)
	pick(mask, driver.AttrMaxReadsIssued, &a.MaxReadsIssued, b.MaxReadsIssued)
	pick(mask, driver.AttrMaxReadsServed, &a.MaxReadsServed, b.MaxReadsServed)
	pick(mask, driver.AttrMinRNRTimer, &a.MinRNRTimer, b.MinRNRTimer)
	pick(mask, driver.AttrTimeout, &a.Timeout, b.Timeout)
	pick(mask, driver.AttrRetries, &a.Retries, b.Retries)
	pick(mask, driver.AttrRNRRetries, &a.RNRRetries, b.RNRRetries)
	return a
}

func (q *queuePair) Modify(attr *driver.QPAttr, mask driver.AttrMask) error {
	fabric.mu.Lock()
	defer fabric.mu.Unlock()
	from, next := q.attr.State, merge(q.attr, attr, mask)
	switch {
	case !allows(q.kind, from, next.State, mask&^driver.AttrState):
		return invalid("a queue pair cannot go from state %d to %d with attributes %#x", from, next.State, uint32(mask))
	case next.PKeyIndex != 0:
		return invalid("the partition key index is %d, and the only one is 0", next.PKeyIndex)
	case next.State == driver.StateReset:
		q.reset()
		return nil
	case next.State == driver.StateError:
		q.fail(driver.Flushed)
		return nil
	case next.State == driver.StateRTR && (!q.connected() || next.Path.GID != portGID()):
		if err := q.domain.device.join(); err != nil { // its peers may be other processes
			return err
		}
	}
	q.attr = next
	return nil
}
