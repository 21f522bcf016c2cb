package driver

// GIDLister is a Device that can say which entries of a GID table are in use,
// which spares reading a table of a thousand entries one at a time.
type GIDLister interface {
	GIDsInUse(port uint8) ([]int, error)
}
