package mem

// Limit is MaxMemory, with the default filled in.
func (a *Allocator) Limit() int {
	a.once.Do(a.setUp)
	return a.limit
}
