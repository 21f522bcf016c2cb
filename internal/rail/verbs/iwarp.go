package verbs

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

const cmSecretSize = 16

// cm is a rail's use of the connection manager, which joins queue pairs on iWARP. It stays empty elsewhere.
type cm struct {
	listener *rdma.CMListener
	secret   []byte // tells the dialler's requests from a stranger's
	conns    []*rdma.CMConn
}

// listen waits for the dialler, and says where in the listener's offer.
func (w *cm) listen(local netip.Addr, o *wire.Offer) (err error) {
	w.secret = make([]byte, cmSecretSize)
	_, _ = rand.Read(w.secret)
	if w.listener, err = rdma.ListenCM(netip.AddrPortFrom(local, 0)); err == nil {
		o.CM, o.Ticket = w.listener.Addr(), w.secret
	}
	return err
}

// join takes the dialler's out last, so that only that pair, which awaitProbes
// can prod, may be sent to while the listener is still accepting it.
func (p *Path) join(ctx context.Context) error {
	r, w := p.end, &p.end.closing.cm
	if p.dialer {
		for _, i := range [...]int{bulk, list, twin, in, out} {
			if err := w.dial(ctx, r.pairs[i].qp, &r.at, p.peer); err != nil {
				return err
			}
		}
		return nil
	}
	for _, i := range [...]int{bulk, list, twin, out, in} {
		if err := w.accept(ctx, r.pairs[i].qp); err != nil {
			return err
		}
	}
	return w.listener.Close()
}

func (w *cm) dial(ctx context.Context, qp *rdma.QP, from *port, peer wire.Offer) error {
	if !peer.CM.IsValid() || len(peer.Ticket) != cmSecretSize {
		return errors.New("the peer's offer has no address for the connection manager")
	}
	conn, err := rdma.ResolveCM(ctx, from.addr, peer.CM)
	if err != nil {
		return err
	}
	w.conns = append(w.conns, conn)
	if conn.DeviceName() != from.device.info.Name {
		return fmt.Errorf("the route to %v leaves by %s", peer.CM.Addr(), conn.DeviceName())
	}
	return conn.Connect(ctx, qp, peer.Ticket)
}

func (w *cm) accept(ctx context.Context, qp *rdma.QP) error {
	for {
		conn, err := w.listener.Next(ctx)
		if err != nil {
			return err
		}
		if bytes.HasPrefix(conn.PrivateData(), w.secret) {
			w.conns = append(w.conns, conn)
			return conn.Accept(ctx, qp, nil)
		}
		_, _ = conn.Reject(nil), conn.Close()
	}
}

func (w *cm) disconnect() {
	for _, conn := range w.conns {
		_ = conn.Disconnect()
	}
}

// close follows the closing of the queue pairs.
func (w *cm) close() {
	for _, conn := range w.conns {
		_ = conn.Close()
	}
	_ = w.listener.Close()
}
