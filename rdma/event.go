package rdma

import "context"

// EventType is the kind of an asynchronous event.
type EventType uint8

// The asynchronous events, as in ibv_get_async_event(3).
const (
	EventCQError EventType = iota // it overflowed, and has lost completions
	EventQPFatal
	EventQPRequestError
	EventQPAccessError
	EventEstablished
	EventSQDrained
	EventPathMigrated
	EventPathMigrationError
	EventDeviceFatal // it failed or was unplugged; its objects complete nothing more, and can still be closed
	EventPortActive
	EventPortError
	EventLIDChange
	EventPKeyChange
	EventSMChange
	EventSRQError
	EventSRQLimit
	EventLastRequestReached // a failed QP will take no more receives from its SRQ
	EventClientReregister
	EventGIDChange
)

// Event is something that happened outside any request. At most one of Port,
// QP, CQ and SRQ is set; none is if the subject has since been destroyed.
type Event struct {
	Type EventType
	Port int
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
}

// NextEvent waits for an asynchronous event, which needs no acknowledgement.
// Each event goes to one caller. After Close the error matches [ErrClosed].
func (d *Device) NextEvent(ctx context.Context) (Event, error) {
	const op = "wait for event"
	if err := d.enter(op); err != nil {
		return Event{}, err
	}
	err := d.events.open(d.drv.EventFD())
	d.life.done() // from here Close waits for the waiter instead, and so releases the device itself
	if err != nil {
		return Event{}, d.fail(op, err)
	}
	e, found := d.backlog.takeOrAttend()
	if !found {
		defer d.backlog.leave()
		err = d.events.until(ctx, func() (err error) {
			e, err = d.readEvent()
			return err
		})
	}
	if err != nil {
		return Event{}, d.fail(op, err)
	}
	return Event{Type: EventType(e.Type), Port: int(e.Port), QP: subject[QP](d, e.QP), CQ: subject[CQ](d, e.CQ), SRQ: subject[SRQ](d, e.SRQ)}, nil
}

// subject returns the handle of a driver's object, or nil if that is nil or has been destroyed.
func subject[T any](d *Device, object any) *T {
	found, _ := d.subjects.Load(object)
	handle, _ := found.(*T)
	return handle
}
