package pollers

import "strconv"

// Mode says how much a waiter polls before it sleeps.
type Mode uint8

// The modes. In each, at most one goroutine spins for a completion queue, and it
// yields to any other that needs the processor.
const (
	Adaptive Mode = iota // poll briefly, for as long as that pays, then sleep
	Sleep                // never spin
	Busy                 // never sleep while someone waits
)

func (m Mode) String() string {
	if m > Busy {
		return "Mode(" + strconv.Itoa(int(m)) + ")"
	}
	return [...]string{"adaptive", "sleep", "busy"}[m]
}
