package mem

const (
	slotUnit  = 64      // the alignment of every allocation
	pageSize  = 4 << 10 // the unit of spans, whatever the kernel's is
	maxSlot   = pageSize / 2
	maxCached = 64 << 10
)

// class is a size class. From 1 to lastSlotClass it counts the units in a slot
// of a shared page, and above that whole pages.
type class uint8

const (
	classEmpty    class = 0
	lastSlotClass class = maxSlot / slotUnit
	classLarge          = lastSlotClass + maxCached/pageSize + 1 // whole pages, never cached
	classBuffer         = classLarge + 1                         // the caller's memory
)

// slotClasses maps a number of units to the largest slot that fits in a page as often.
var slotClasses = func() (classes [lastSlotClass + 1]class) {
	const units = pageSize / slotUnit
	for n := class(1); n <= lastSlotClass; n++ {
		classes[n] = units / (units / n)
	}
	return classes
}()

// classOf gives the class of an allocation of n bytes, and the bytes it takes.
func classOf(n int) (c class, size int) {
	if n <= maxSlot {
		c = slotClasses[(n+slotUnit-1)/slotUnit]
		return c, int(c) * slotUnit
	}
	pages := (n + pageSize - 1) / pageSize
	if n > maxCached {
		return classLarge, pages * pageSize
	}
	return lastSlotClass + class(pages), pages * pageSize
}
