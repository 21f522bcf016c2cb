package mr

import "github.com/verbena-rdma/verbena/internal/mem"

// The errors about memory. They arrive wrapped with details: match them with errors.Is.
var (
	// ErrFreed means that a local region has been freed, or is the zero value.
	ErrFreed = mem.ErrFreed
	// ErrOutOfRange means that a size or offset is negative or lies outside a
	// region, or that an atomic's word is not aligned.
	ErrOutOfRange = mem.ErrOutOfRange
	// ErrAccess means that a remote region was lent without the right that a
	// request needs, or that read-only memory was given as a destination.
	ErrAccess = mem.ErrAccess
	// ErrRevoked means that a remote region's lease has ended.
	ErrRevoked = mem.ErrRevoked
	// ErrBadToken means that a token is damaged, that it or a remote region
	// belongs to another connection, or that a remote region is the zero value.
	ErrBadToken = mem.ErrBadToken
	// ErrNoMemory means that MaxMemory or the locked-memory limit has been reached.
	ErrNoMemory = mem.ErrNoMemory
)
