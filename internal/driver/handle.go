package driver

// Handle is embedded, under an unexported name, in an object of package rdma.
// It lets the runtime post and poll without rdma's checks, locks and copies,
// and adds nothing to the public API.
type Handle[T any] struct{ object T }

// NewHandle wraps a driver's object.
func NewHandle[T any](object T) Handle[T] { return Handle[T]{object} }

func (h *Handle[T]) unwrap() T { return h.object }

// Beneath returns the driver's object under an open *rdma.QP or *rdma.CQ. Whoever
// uses it takes over the rules in this package's overview.
func Beneath[T any](owner interface{ unwrap() T }) T { return owner.unwrap() }
