package rdma

import (
	"container/list"
	"sync"
	"time"

	"github.com/verbena-rdma/verbena/internal/driver"
)

const (
	lastRequestTimeout = time.Second
	lastRequestPause   = 200 * time.Microsecond
)

// backlog keeps, for NextEvent, the events that a queue pair read while looking
// for its own. It grows only while no call is waiting, so none needs waking.
type backlog struct {
	mu      sync.Mutex
	events  list.List                     // of driver.Event
	places  map[driver.QP][]*list.Element // of each queue pair's events, or of the rest under nil; oldest first
	readers int                           // calls of NextEvent that are waiting on the driver
}

// takeOrAttend returns the oldest event. If there is none, the caller reads from
// the driver and then calls leave.
func (b *backlog) takeOrAttend() (e driver.Event, found bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.events.Len() == 0 {
		b.readers++
		return e, false
	}
	e, _ = b.events.Remove(b.events.Front()).(driver.Event)
	if b.places[e.QP] = b.places[e.QP][1:]; len(b.places[e.QP]) == 0 {
		delete(b.places, e.QP)
	}
	return e, true
}

func (b *backlog) leave() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.readers--
}

// withdraw drops a destroyed queue pair's unread events, as a driver does.
func (b *backlog) withdraw(qp driver.QP) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, place := range b.places[qp] {
		b.events.Remove(place)
	}
	delete(b.places, qp)
}

// readEvent takes an event from the driver without waiting.
func (d *Device) readEvent() (driver.Event, error) {
	e, err := d.drv.NextEvent()
	if err == nil && e.Type == driver.EventLastRequestReached {
		if qp := subject[QP](d, e.QP); qp != nil {
			qp.offSRQ.Store(true)
		}
	}
	return e, err
}

// readAhead moves the driver's events to the backlog, unless NextEvent is reading them.
func (d *Device) readAhead() {
	b := &d.backlog
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.readers == 0 {
		e, err := d.readEvent()
		if err != nil {
			return
		}
		b.places[e.QP] = append(b.places[e.QP], b.events.PushBack(e))
	}
}

// awaitLastRequest waits for a failed queue pair to finish with its SRQ. Were it
// destroyed sooner, a receive that a message had begun to fill would never
// complete. It polls, since the device's waiter goes with Device.Close.
func (qp *QP) awaitLastRequest() {
	if qp.pd.dev.attr.VendorID == driver.VendorSoftIWARP {
		return // it raises no such event
	}
	for deadline := time.Now().Add(lastRequestTimeout); ; time.Sleep(lastRequestPause) {
		late := time.Now().After(deadline)
		if qp.pd.dev.readAhead(); qp.offSRQ.Load() || late {
			return
		}
	}
}
