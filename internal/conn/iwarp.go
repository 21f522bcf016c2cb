package conn

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"net/netip"

	"github.com/verbena-rdma/verbena/internal/driver"
	"github.com/verbena-rdma/verbena/internal/wire"
	"github.com/verbena-rdma/verbena/rdma"
)

const (
	cmSecretSize = 16
	proofSize    = 8
)

// iwarpState is what a connection needs only on iWARP, whose queue pairs are
// joined by the connection manager.
type iwarpState struct {
	local    netip.Addr
	listener *rdma.CMListener
	secret   []byte // tells the dialler's requests from a stranger's
	conns    []*rdma.CMConn

	// The proof word is what a peer reads after its write, and where ours land.
	proof    *rdma.MR
	peerAddr uint64
	peerKey  uint32
}

// interfaceAddr finds an iWARP port's IP address. Its GID starts with the
// hardware address of its network interface.
func interfaceAddr(gid rdma.GID, preferred netip.Addr) (best netip.Addr, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return best, err
	}
	for _, ifc := range interfaces {
		if len(ifc.HardwareAddr) == 0 || !bytes.HasPrefix(gid[:], ifc.HardwareAddr) {
			continue
		}
		addrs, _ := ifc.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			switch addr := prefix.Addr(); {
			case err != nil || addr.IsLinkLocalUnicast():
			case addr == preferred:
				return addr, nil
			case !best.IsValid() || addr.Is4() && !best.Is4():
				best = addr
			}
		}
	}
	if !best.IsValid() {
		return best, errors.New("its network interface has no routable IP address; give it one")
	}
	return best, nil
}

func (c *Conn) openIWARP(local netip.Addr) (err error) {
	w := &iwarpState{local: local}
	c.mu.Lock()
	c.iwarp = w
	c.mu.Unlock()
	word := c.ring.bytes[proofOffset:][:proofSize]
	clear(word)
	if w.proof, err = c.device.domain.Register(word, rdma.LocalWrite|rdma.RemoteWrite|rdma.RemoteRead); err != nil || c.dialer {
		return err
	}
	w.secret = make([]byte, cmSecretSize)
	_, _ = rand.Read(w.secret)
	w.listener, err = rdma.ListenCM(netip.AddrPortFrom(local, 0))
	return err
}

func (w *iwarpState) offer(o *wire.Offer) {
	o.ProofAddr, o.ProofKey = w.proof.Addr(), w.proof.RemoteKey()
	if w.listener != nil {
		o.CM, o.Ticket = w.listener.Addr(), w.secret
	}
}

func (w *iwarpState) proofSGE() driver.SGE {
	return driver.SGE{Addr: w.proof.Addr(), Len: proofSize, Key: w.proof.LocalKey()}
}

// connectIWARP joins the bulk queue pair first, so that only the main one, which
// awaitProbe can prod, may be sent to while the listener is still accepting it.
func (c *Conn) connectIWARP(ctx context.Context, peer wire.Offer) error {
	w := c.iwarp
	c.mu.Lock()
	w.peerAddr, w.peerKey = peer.ProofAddr, peer.ProofKey
	c.mu.Unlock()
	for _, qp := range [...]*rdma.QP{c.bulk.QP, c.main.QP} {
		var err error
		if c.dialer {
			err = w.dial(ctx, qp, c.device.info.Name, peer)
		} else {
			err = w.accept(ctx, qp)
		}
		if err != nil {
			return err
		}
	}
	if w.listener != nil {
		return w.listener.Close()
	}
	return nil
}

func (w *iwarpState) dial(ctx context.Context, qp *rdma.QP, device string, peer wire.Offer) error {
	if !peer.CM.IsValid() || len(peer.Ticket) != cmSecretSize {
		return errors.New("the peer's offer has no address for the connection manager")
	}
	cm, err := rdma.ResolveCM(ctx, w.local, peer.CM)
	if err != nil {
		return err
	}
	w.conns = append(w.conns, cm)
	if cm.DeviceName() != device {
		return fmt.Errorf("the route to %v leaves by %s", peer.CM.Addr(), cm.DeviceName())
	}
	return cm.Connect(ctx, qp, peer.Ticket)
}

func (w *iwarpState) accept(ctx context.Context, qp *rdma.QP) error {
	for {
		cm, err := w.listener.Next(ctx)
		if err != nil {
			return err
		}
		if bytes.HasPrefix(cm.PrivateData(), w.secret) {
			w.conns = append(w.conns, cm)
			return cm.Accept(ctx, qp, nil)
		}
		_, _ = cm.Reject(nil), cm.Close()
	}
}

func (w *iwarpState) disconnect() {
	if w == nil {
		return
	}
	for _, cm := range w.conns {
		_ = cm.Disconnect()
	}
}

// close follows the closing of the queue pairs.
func (w *iwarpState) close() {
	if w == nil {
		return
	}
	for _, cm := range w.conns {
		_ = cm.Close()
	}
	if w.listener != nil {
		_ = w.listener.Close()
	}
	if w.proof != nil {
		_ = w.proof.Close()
	}
}
