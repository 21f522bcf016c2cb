package soft

import (
	"context"
	"crypto/rand"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/verbena-rdma/verbena/internal/soft/packet"
	"github.com/verbena-rdma/verbena/internal/soft/ring"
)

const (
	nameSize, secretSize = 16, 16
	memorySeals          = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW | unix.F_SEAL_SEAL
	// joinPatience is how long a process that has connected may take to show the secret.
	joinPatience = 5 * time.Second
)

// ticket is the version, the socket's name and the secret.
type ticket [1 + nameSize + secretSize]byte

func (t *ticket) addr() *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprintf("@verbena/shm/%x", t[1:1+nameSize])}
}

func (t *ticket) secret() []byte { return t[1+nameSize:] }

// Offer is an invitation to one process of the same user to share memory.
type Offer struct {
	ticket   ticket
	listener *net.UnixListener
	closed   context.Context
	close    context.CancelFunc
}

func cannotShare(err error) error {
	if errors.Is(err, unix.EMFILE) {
		err = fmt.Errorf("%w; raise ulimit -n", err)
	}
	return fmt.Errorf("cannot share memory with the peer: %w", err)
}

var errStranger = errors.New("a stranger came to the offer")

// OfferShared makes an offer, which the caller closes whether or not it is taken up.
func OfferShared() (*Offer, error) {
	o := &Offer{ticket: ticket{packet.Version}}
	_, _ = rand.Read(o.ticket[1:]) // never fails
	var err error
	if o.listener, err = net.ListenUnix("unix", o.ticket.addr()); err != nil {
		return nil, cannotShare(err)
	}
	o.closed, o.close = context.WithCancel(context.Background())
	return o, nil
}

// Ticket is what the peer passes to JoinShared.
func (o *Offer) Ticket() []byte { return append([]byte(nil), o.ticket[:]...) }

// Close withdraws the offer. A link that Accept has returned lives on.
func (o *Offer) Close() error {
	o.close()
	if err := o.listener.Close(); !errors.Is(err, net.ErrClosed) {
		return err
	}
	return nil
}

// Accept waits for the holder of the ticket, and ignores anyone else. If ctx
// ends first, the offer is withdrawn.
func (o *Offer) Accept(ctx context.Context) (*Link, error) {
	defer context.AfterFunc(ctx, func() { _ = o.Close() })() // the accept reports it
	for {
		c, err := o.listener.AcceptUnix()
		if err != nil {
			if ctx.Err() != nil {
				err = ctx.Err()
			}
			return nil, cannotShare(err)
		}
		pid, fd, err := o.admit(c)
		if err == nil {
			return shareOver(c, pid, fd, false)
		}
		_ = c.Close() // nothing was sent
		if !errors.Is(err, errStranger) {
			return nil, cannotShare(err)
		}
	}
}

// admit returns the memory that c's process sends, if it is this user's and knows the secret.
func (o *Offer) admit(c *net.UnixConn) (pid, fd int, err error) {
	pid, err = sameUser(c)
	if err != nil || c.SetReadDeadline(time.Now().Add(joinPatience)) != nil {
		return 0, 0, errStranger
	}
	defer context.AfterFunc(o.closed, func() { _ = c.SetReadDeadline(time.Now()) })() // fails only once c is closed
	var secret [secretSize]byte
	control := make([]byte, unix.CmsgSpace(4))
	n, controlLen, flags, _, err := c.ReadMsgUnix(secret[:], control)
	if err != nil {
		return 0, 0, errStranger
	}
	var fds []int
	if messages, err := unix.ParseSocketControlMessage(control[:controlLen]); err == nil && len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0]) // anything else holds no descriptor
	}
	invited := subtle.ConstantTimeCompare(secret[:n], o.ticket.secret()) == 1
	switch {
	case invited && len(fds) == 1:
		return pid, fds[0], nil
	case invited && len(fds) == 0 && flags&unix.MSG_CTRUNC != 0: // the kernel's only sign that it had no room
		return 0, 0, fmt.Errorf("receiving its memory: %w", unix.EMFILE)
	}
	for _, fd := range fds {
		_ = unix.Close(fd) // never used
	}
	return 0, 0, errStranger
}

// JoinShared takes up an offer, whether or not its Accept has been called yet.
func JoinShared(ctx context.Context, offered []byte) (*Link, error) {
	if len(offered) != len(ticket{}) || offered[0] != packet.Version {
		return nil, cannotShare(errors.New("its ticket is damaged or of another version"))
	}
	if err := ctx.Err(); err != nil {
		return nil, cannotShare(err)
	}
	t := ticket(offered)
	c, err := net.DialUnix("unix", nil, t.addr()) // succeeds or fails at once
	if errors.Is(err, unix.ECONNREFUSED) {
		err = fmt.Errorf("its offer is withdrawn, or is in another network namespace: %w", err)
	}
	if err != nil {
		return nil, cannotShare(err)
	}
	pid, err := sameUser(c)
	if err != nil {
		return nil, cannotShare(errors.Join(err, c.Close()))
	}
	fd, err := unix.MemfdCreate("verbena-link", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, cannotShare(errors.Join(os.NewSyscallError("memfd_create", err), c.Close()))
	}
	if err = seal(fd); err == nil {
		_, _, err = c.WriteMsgUnix(t.secret(), unix.UnixRights(fd), nil)
	}
	if err != nil {
		return nil, cannotShare(errors.Join(err, c.Close(), closeFD(fd)))
	}
	return shareOver(c, pid, fd, true)
}

func seal(fd int) error {
	if err := unix.Ftruncate(fd, int64(ring.Size)); err != nil {
		return os.NewSyscallError("ftruncate", err)
	}
	_, err := unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, memorySeals)
	return os.NewSyscallError("sealing the memory", err)
}

// mapSealed refuses memory that could shrink, since touching it would then kill the process.
func mapSealed(fd int) ([]byte, error) {
	var stat unix.Stat_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&memorySeals != memorySeals || unix.Fstat(fd, &stat) != nil || stat.Size != int64(ring.Size) {
		return nil, fmt.Errorf("its memory is not sealed at %d bytes", ring.Size)
	}
	memory, err := unix.Mmap(fd, 0, ring.Size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return memory, os.NewSyscallError("mmap", err)
}

// shareOver makes a link of the memory behind fd. It closes c and fd.
func shareOver(c *net.UnixConn, pid, fd int, creator bool) (*Link, error) {
	defer func() { _ = unix.Close(fd) }() // the mapping keeps the memory
	bell, err := takeOver(c)
	if err != nil {
		return nil, cannotShare(err)
	}
	memory, err := mapSealed(fd)
	if err != nil {
		return nil, cannotShare(errors.Join(err, closeFD(bell)))
	}
	return attachShared(memory, creator, bell, pid), nil
}
