package driver

// PaddingTruster is a CQ whose device is safe with short receives only at a cost in speed.
type PaddingTruster interface {
	// TrustPadding promises that queue pairs made from now on, if they report their
	// receives here, get none of under 64 bytes.
	TrustPadding()
}
