package software

import (
	"errors"

	"github.com/verbena-rdma/verbena/internal/engine"
	"github.com/verbena-rdma/verbena/internal/guard"
	"github.com/verbena-rdma/verbena/internal/mem"
	"github.com/verbena-rdma/verbena/internal/rail"
)

var (
	errUnasked  = errors.New("it sent an answer or bytes that were not asked for")
	errEarlyAck = errors.New("it acknowledged what it cannot have")
	errTooMany  = errors.New("it has too many reads and atomics under way")
)

// landing is where the payloads of the accepted packets go, and what follows once all are there.
type landing struct {
	runs     [][]byte
	ops      []*rail.Op // of each run
	next     int
	message  bool // some of it is for a Receive
	ends     uint64
	finished []*rail.Op
}

// answer is owed to a read, whose bytes are taken as they are sent, or else is ready.
type answer struct {
	span
	ready Header
}

// Accept checks a packet other than a frame, and reports whether the rail still listens. Then the carrier
// moves its payload, with Fill or Landed, and calls Settle. It may accept several packets first.
func (l *Link) Accept(h Header) bool {
	err := errHeader
	switch {
	case h.Len > MaxPiece:
	case h.Kind == Write || h.Kind == WriteEnd:
		err = l.acceptWrite(h)
	case h.Kind == Message || h.Kind == MessageEnd:
		err = l.acceptMessage(h)
	case h.Kind == Data || h.Kind == Value || h.Kind == Skip:
		err = l.acceptAnswer(h)
	case h.Kind == Read || h.Kind == CompareAndSwap || h.Kind == FetchAdd:
		err = l.acceptFetch(h)
	case h.Kind == Operand:
		l.operands, err = [2]uint64{h.Word, l.operands[0]}, nil
	case h.Kind == Ack:
		err = l.acceptAck(h.Word, h.Key)
	case h.Kind == Probe:
		l.probed, err = l.probed+1, nil
	case h.Kind == End:
		l.Ended(Reason(h.Key))
		return false
	}
	if err != nil {
		l.Breach(err)
	}
	return !l.Deaf
}

// expect has the next n bytes of payload go to the start of s.
func (to *landing) expect(s *span, n int) {
	for n > 0 {
		run := s.take(n)
		to.runs, to.ops, n = append(to.runs, run), append(to.ops, s.op), n-len(run)
		s.op.Pending++
	}
}

func (l *Link) acceptWrite(h Header) error {
	s, ok := l.keys.find(h.Key, h.Word, h.Len, mem.Write)
	if !ok {
		return errNoAccess
	}
	if l.landing.expect(&s, h.Len); h.Kind == WriteEnd {
		l.landing.ends++
	}
	return nil
}

func (l *Link) acceptMessage(h Header) error {
	if l.receives.Len() == 0 || h.Len > l.receives.At(0).left {
		return errUnasked
	}
	s, to := l.receives.At(0), &l.landing
	to.expect(s, h.Len)
	if to.message = true; h.Kind == MessageEnd {
		s.op.Result = uint64(len(s.op.Segments[0].Bytes) - s.left)
		to.ends, to.finished = to.ends+1, append(to.finished, s.op)
		l.receives.Drop()
	}
	return nil
}

func (l *Link) acceptAnswer(h Header) error {
	if l.fetches.Len() == 0 {
		return errUnasked
	}
	f := l.fetches.At(0)
	switch isRead := f.op.Kind == rail.Read; {
	case h.Kind == Skip && (Reason(h.Key) == Gone || Reason(h.Key) == Misaligned):
		f.op.Err, f.left, l.fetching = Reason(h.Key).err(), 0, l.fetching-f.left
	case h.Kind == Value && !isRead:
		f.op.Result = h.Word
	case h.Kind == Data && isRead && h.Len <= f.left:
		l.landing.expect(&f.span, h.Len)
		l.fetching -= h.Len
	default:
		return errUnasked
	}
	if f.left == 0 {
		if f.last {
			l.landing.finished = append(l.landing.finished, f.op)
		}
		l.fetches.Drop()
	}
	return nil
}

func (l *Link) acceptAck(count uint64, probes uint32) error {
	for ; count > 0; count-- {
		if l.unacked.Len() == 0 || l.carrier.Holds(l.unacked.At(0).mark) {
			return errEarlyAck
		}
		l.landing.finished = append(l.landing.finished, l.unacked.Pop().op)
	}
	if probes == 0 {
		return nil
	}
	return l.pacer.answered(engine.Uptime(), probes)
}

func (l *Link) acceptFetch(h Header) error {
	n, right := h.Len, mem.Read
	if h.Kind != Read {
		n, right = 8, mem.Atomic
	}
	s, ok := l.keys.find(h.Key, h.Word, n, right)
	switch {
	case !ok || n == 0:
		return errNoAccess
	case l.answers.Len() == maxFetches:
		return errTooMany
	case h.Kind == Read:
		l.answers.Push(answer{span: s})
		l.answering += n
		s.op.Pending++
		return nil
	}
	ready := Header{Kind: Skip, Key: uint32(Misaligned)}
	if word := s.take(n); len(word) == n && AddressOf(word)%8 == 0 {
		ready.Key = uint32(Gone)
		if old, ok := guard.ApplyAtomic(word, h.Kind == FetchAdd, l.operands); ok {
			ready = Header{Kind: Value, Word: old}
		}
	}
	l.answers.Push(answer{ready: ready})
	return nil
}

// Awaited returns the memory that payload has yet to fill. It must not be touched once the link is Deaf.
func (l *Link) Awaited() [][]byte { return l.landing.runs[l.landing.next:] }

// Landed notes that the first n bytes of Awaited have been filled.
func (l *Link) Landed(n int) {
	for to := &l.landing; n > 0; to.next++ {
		run := &to.runs[to.next]
		if n < len(*run) {
			*run = (*run)[n:]
			return
		}
		to.ops[to.next].Pending--
		n, *run, to.ops[to.next] = n-len(*run), nil, nil
	}
}

// Fill copies payload from the start of src, and returns the rest.
func (l *Link) Fill(src []byte) []byte {
	for to := &l.landing; len(src) > 0 && to.next < len(to.runs) && !l.Deaf; {
		run, op := to.runs[to.next], to.ops[to.next]
		if !Copy(run, src, op.MayFault) {
			if op.Kind != rail.Read { // a frame that announces these bytes may be on its way
				l.Fail(mem.ErrGone)
				break
			}
			op.Err = mem.ErrGone
		}
		n := min(len(run), len(src))
		l.Landed(n)
		src = src[n:]
	}
	return src
}

// Settle ends the accepted packets and reports true, unless payload is awaited. A Turn must follow.
func (l *Link) Settle() bool {
	to := &l.landing
	if to.next < len(to.runs) || l.Deaf {
		return false
	}
	l.owed += to.ends
	to.runs, to.ops, to.next, to.ends, to.message = to.runs[:0], to.ops[:0], 0, 0, false
	for i, op := range to.finished {
		to.finished[i] = nil
		op.Done(op)
	}
	to.finished = to.finished[:0]
	return true
}

func (l *Link) acknowledge() {
	if l.owed == 0 && l.probed == 0 || l.Err != nil {
		return
	}
	if b, room := l.begin(false); room > 0 {
		b.Headers, l.owed, l.probed = append(b.Headers, Header{Kind: Ack, Key: l.probed, Word: l.owed}), 0, 0
		l.send(true)
	}
}

// answer sends as many answers as the carrier has room for.
func (l *Link) answer() {
	for l.answers.Len() > 0 && l.Err == nil {
		first := l.answers.At(0)
		b, room := l.begin(l.answering >= bulkSize && first.left >= LendRun && first.op.Size >= LendRun*len(first.op.Segments))
		if room == 0 {
			return
		}
		room = min(room, Piece)
		// Bulk is of one key, since the peer may give that back while another's bytes are still lent.
		lender := first.op
		for l.answers.Len() > 0 && b.hasRoom(room) {
			if a := l.answers.At(0); a.op == nil {
				b.Headers = append(b.Headers, a.ready)
				l.answers.Drop()
			} else if a.op == lender || !b.Bulk {
				l.answerRead(a, room)
			} else {
				break
			}
		}
		if l.send(true); b.Bulk {
			lender.Result = l.carrier.Mark()
		}
	}
}

// answerRead adds a packet with the next bytes of a, which is the first answer.
func (l *Link) answerRead(a *answer, room int) {
	b, h, before := &l.batch, Header{Kind: Data}, a.left
	for a.left > 0 && b.hasRoom(room) {
		run := a.take(room - b.Size)
		if a.op.MayFault && !present(run) {
			a.op.Pending--
			l.answering -= before
			*a = answer{ready: Header{Kind: Skip, Key: uint32(Gone)}}
			break
		}
		b.Runs, b.Size, h.Len = append(b.Runs, run), b.Size+len(run), h.Len+len(run)
		b.mayFault = b.mayFault || a.op.MayFault
	}
	if b.Headers = append(b.Headers, h); a.op == nil {
		return
	}
	if l.answering -= h.Len; a.left == 0 {
		a.op.Pending--
		l.answers.Drop()
	}
}
