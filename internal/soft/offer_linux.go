package soft

import (
	"context"
	"errors"
)

// Offer is an invitation to share memory.
type Offer struct{}

// OfferShared fails with errors.ErrUnsupported.
func OfferShared() (*Offer, error) { return nil, errors.ErrUnsupported }

// Ticket is empty.
func (*Offer) Ticket() []byte { return nil }

// Accept fails with errors.ErrUnsupported.
func (*Offer) Accept(context.Context) (*Link, error) { return nil, errors.ErrUnsupported }

// Close does nothing.
func (*Offer) Close() error { return nil }

// JoinShared fails with errors.ErrUnsupported.
func JoinShared(context.Context, []byte) (*Link, error) { return nil, errors.ErrUnsupported }
