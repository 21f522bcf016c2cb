package rdma

import "errors"

// DCTConfig describes a DC target. Only CQ is required.
type DCTConfig struct {
	CQ       *CQ    // for its receives
	Port     int    // 0: the first that is active
	GIDIndex *int   // nil: the recommended GID
	Inline   int    // the inline size that the device is asked for
	Key      uint64 // what an initiator must present as Destination.DCKey
	SRQ      SRQConfig

	TrafficClass, ServiceLevel uint8  // of its replies
	PKey                       uint16 // as in InitAttr
}

// DCT is a dynamically connected target, which any number of [DC] queue pairs
// can send to, read and write. It needs soft0 or an mlx5 card; the mlx5 code has
// been checked against the library's headers, but not run on a card.
type DCT struct {
	qp  *QP
	srq *SRQ
}

// NewDCT makes a target that is ready to receive, with an SRQ of its own.
func (pd *PD) NewDCT(cfg DCTConfig) (*DCT, error) {
	const op = "create DCT"
	if pd.isZero() {
		return nil, zeroError(op)
	}
	qpCfg := QPConfig{
		Type: dcTarget, RecvCQ: cfg.CQ, Inline: cfg.Inline, Port: cfg.Port, GIDIndex: cfg.GIDIndex,
		TrafficClass: cfg.TrafficClass, ServiceLevel: cfg.ServiceLevel,
	}
	err := pd.dev.checkQP(&qpCfg)
	if err == nil && cfg.CQ == nil {
		err = invalid("CQ is missing")
	}
	if err != nil {
		return nil, pd.dev.fail(op, err)
	}
	t := new(DCT)
	if t.srq, err = pd.NewSRQ(cfg.SRQ); err != nil {
		return nil, err
	}
	qpCfg.SRQ = t.srq
	if t.qp, err = pd.newQP(op, qpCfg, cfg.Key); err == nil {
		err = t.start(op, cfg.PKey)
	}
	if err != nil {
		return nil, errors.Join(err, t.Close())
	}
	return t, nil
}

// start gives the target a path to its own port, from which the device takes
// the source of its replies.
func (t *DCT) start(op string, key uint16) error {
	self := t.qp.Endpoint()
	self.NeedsGRH = true // an initiator may be in another subnet
	path := t.qp.PathTo(self)
	return t.qp.control(op, func() error {
		if err := t.qp.toInit(InitAttr{PKey: key}, false); err != nil {
			return err
		}
		return t.qp.toRTR(RTRAttr{Path: path})
	})
}

func (t *DCT) inner() *QP {
	if t == nil {
		return nil
	}
	return t.qp
}

// Number returns what an initiator gives as Destination.QPN.
func (t *DCT) Number() uint32 { return t.inner().Number() }

// Endpoint returns the target's address, for an initiator's [QP.PathTo].
func (t *DCT) Endpoint() Endpoint { return t.inner().Endpoint() }

// SRQ returns the queue on which to post the target's receives. Close closes it.
func (t *DCT) SRQ() *SRQ {
	if t == nil {
		return nil
	}
	return t.srq
}

// Close destroys the target and closes its SRQ.
func (t *DCT) Close() error { return errors.Join(t.inner().Close(), t.SRQ().Close()) }
