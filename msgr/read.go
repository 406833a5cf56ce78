package msgr

import (
	"errors"
	"fmt"
	"runtime"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
)

const (
	// The read buffer follows the traffic. An idle link keeps only the small one.
	smallRead  = 1 << 10
	mediumRead = 16 << 10
	largeRead  = 128 << 10
	replyRead  = maxAttachedReply + 192<<10 // only for a frame that needs it
	// maxControlPayload bounds frames other than messages, once the handshake is over.
	maxControlPayload = 256
	// ackEvery is how many bytes may arrive before an acknowledgement is sent for its own sake.
	ackEvery = 2 << 20
	// maxEmptyWakes is how often the reader may wake to nothing before it blocks in Read instead.
	maxEmptyWakes = 64
)

// errNotAReply stops a caller that has the reader's role at a frame that only a goroutine of the
// messenger may handle.
var errNotAReply = errors.New("not a reply")

// reader decodes a link's frames. All but its fixed fields belong to the holder of link.role.
type reader struct {
	link        *link  // fixed
	epoch       uint64 // fixed
	maxAttached int    // fixed

	buf      []byte // small, or the memory of borrowed
	pos, end int
	small    [smallRead]byte
	borrowed *chunk
	readSize int // the buffer that the last read suggests
	preamble wire.PreambleCache
	header   wire.Header
	sum      runningSum // of the segment being read
	caller   *Call      // who has the role, if not a goroutine of ours
	err      error      // what commit found wrong

	table       *handlerTable // with the next two, the last look-up
	handlerType Type
	handler     *handler
	request     Request // lent to fast handlers
	plainCtx    handlerContext
	timedCtx    handlerContext
	batches     sampler
	handled     sampler

	// What has come since the last commit.
	seq, ack uint64
	arrived  arrivals
	pending  []*Request // for queued handlers
	ackNow   bool
	requests bool // this batch had messages other than replies
	yield    bool // this batch made another goroutine runnable
}

type arrivals struct {
	windowed              amount
	messages, bytes       int
	busyTime, handlerTime instant
}

// init runs under session.mu. unread is what the handshake read past its last frame.
func (r *reader) init(l *link, unread []byte) {
	s := l.session
	r.link, r.epoch, r.seq = l, s.epoch, s.inSeq
	if r.maxAttached = maxAttachedReply; s.ceph {
		r.maxAttached = maxAttached
	}
	r.buf, r.end, r.readSize = r.small[:], copy(r.small[:], unread), smallRead
	r.plainCtx.Context, r.plainCtx.fast, r.plainCtx.plain = s.m.ctx, s, true
	r.timedCtx.Context, r.timedCtx.fast = s.m.ctx, s
}

// readAll is the reader goroutine.
func (l *link) readAll() {
	r := &l.reader
	l.role.Lock()
	spin, err := r.batch()
	for emptyWakes := 0; err == nil; {
		n := 0
		switch {
		case l.direct == nil && l.leaseIfDue(spin):
			spin, err = r.batch() // what a caller read and could not handle
			continue
		case l.direct == nil || emptyWakes == maxEmptyWakes:
			n, err = r.readPart(r.space())
		case spin:
			n, err = r.poll()
		default:
			n, err = r.sleep()
		}
		if n == 0 {
			spin = false
			emptyWakes++
			continue
		}
		r.filled(n)
		emptyWakes = 0
		spin, err = r.batch() // an error that came with data comes again
	}
	l.session.fault(l, err)
	r.pos = r.end
	r.resize(smallRead)
	l.role.Unlock()
}

// poll first lets the goroutines run that the last batch woke, since they may produce the next.
func (r *reader) poll() (int, error) {
	l := r.link
	if r.yield {
		r.yield = false
		l.role.Unlock()
		runtime.Gosched()
		l.role.Lock()
	}
	n, err := l.direct.PollRead(r.space())
	return n, readError(err)
}

// sleep leaves the role to callers until something arrives that none of them takes.
func (r *reader) sleep() (int, error) {
	l := r.link
	if r.yield = false; !r.more() && r.borrowed != nil {
		r.resize(smallRead)
	}
	l.role.Unlock()
	waitErr := l.direct.WaitRead(false)
	l.role.Lock()
	n, err := l.direct.TryRead(r.space())
	if n == 0 && err == nil {
		err = waitErr
	}
	return n, readError(err)
}

func readError(err error) error {
	if err != nil {
		return fmt.Errorf("read: %w", err)
	}
	return nil
}

// space returns where the next read goes, with room for the rest of the frame at r.pos.
func (r *reader) space() []byte {
	rest, size := r.buf[r.pos:r.end], r.readSize
	for len(rest) >= wire.PreambleSize && size < min(r.preamble.FrameSize, replyRead) {
		size = nextReadSize(size)
	}
	if size != len(r.buf) {
		r.resize(size)
	} else if r.pos > 0 {
		r.pos, r.end = 0, copy(r.buf, rest)
	}
	return r.buf[r.end:]
}

func nextReadSize(size int) int {
	switch size {
	case smallRead:
		return mediumRead
	case mediumRead:
		return largeRead
	}
	return replyRead
}

// filled takes in n bytes that were read, and sizes the next read by them.
func (r *reader) filled(n int) {
	r.end += n
	r.readSize = len(r.buf)
	if r.end == len(r.buf) {
		r.readSize = min(nextReadSize(r.readSize), max(r.readSize, largeRead))
	} else if r.end <= smallRead/2 {
		r.readSize = smallRead
	}
}

// resize moves the unread bytes to another buffer.
func (r *reader) resize(size int) {
	pool, old, rest := &r.link.session.m.chunks, r.borrowed, r.buf[r.pos:r.end]
	r.borrowed, r.buf = nil, r.small[:]
	if size > smallRead {
		r.borrowed = pool.get(size)
		r.buf = r.borrowed.mem[:size]
	}
	r.pos, r.end = 0, copy(r.buf, rest)
	if old != nil {
		r.request.Message = Message{} // it would keep the chunk alive
		pool.put(old)
	}
}

// more reports whether another frame has at least begun to arrive.
func (r *reader) more() bool { return r.pos < r.end }

// batch handles the frames that have arrived, and reports whether more are worth polling for.
func (r *reader) batch() (spin bool, err error) {
	s := r.link.session
	start := r.batches.start(s.m)
	r.requests = false
	err = r.decode()
	r.arrived.busyTime += s.m.estimate(start)

	s.mu.Lock()
	r.publish()
	spin = r.requests || s.calls.parked > 0 || r.more()
	s.mu.Unlock()
	if err == nil {
		err = r.err
	}
	return spin, err
}

// publish commits, and writes what the frames so far call for.
func (r *reader) publish() {
	s := r.link.session
	r.commit()
	s.regrant()
	s.flush()
	r.yield = r.yield || s.kicked
}

// commit tells the session what has arrived. It runs under session.mu.
func (r *reader) commit() {
	if r.account(); len(r.pending) > 0 {
		r.handOver()
	}
}

func (r *reader) account() {
	l, a := r.link, &r.arrived
	s := l.session
	l.heard = true
	if s.ended != nil {
		return
	}
	if err := s.acknowledge(r.ack); err != nil {
		r.err = err
	}
	if a.messages == 0 {
		return
	}
	s.inSeq, l.body = r.seq, 0
	s.burst.streak = 0
	if l.unacked += a.bytes; l.unacked >= ackEvery || r.ackNow || s.ceph {
		l.ackDue, r.ackNow = true, false
	}
	if w := &s.window; a.windowed.messages > 0 {
		w.received.add(a.windowed)
		w.idle = false
		if !w.received.within(w.granted) {
			r.err = violation("messages beyond the window that was granted")
		}
	}
	s.stats.addArrivals(a, l.encrypted)
	*a = arrivals{}
}

// decode stops when the buffer holds no whole frame.
func (r *reader) decode() error {
	p := &r.preamble
	for r.end-r.pos >= wire.PreambleSize && r.err == nil {
		if r.link.closed.Load() {
			return ErrClosed
		}
		frame := r.buf[r.pos:r.end]
		err := p.Parse(frame)
		switch {
		case err != nil:
		case p.Tag != wire.TagMessage && (p.Count > 1 || p.Len[0] > maxControlPayload):
			err = violation("a frame of %d bytes with tag %d", p.FrameSize, p.Tag)
		case p.Tag == wire.TagMessage && (p.Len[0] != wire.HeaderSize || p.Payload() > r.maxAttached):
			err = r.detachedMessage()
		case len(frame) < p.FrameSize:
			return nil
		case p.Tag == wire.TagMessage:
			err = r.attachedMessage(frame[:p.FrameSize])
		default:
			r.pos += p.FrameSize
			err = r.controlFrame(frame)
		}
		if err != nil && err != wire.ErrAborted {
			return err
		}
	}
	return nil
}

// attachedMessage handles a message whose whole frame is in the read buffer.
func (r *reader) attachedMessage(frame []byte) error {
	p := &r.preamble
	if err := r.parseHeader(frame); err != nil {
		return err
	}
	if r.caller != nil && r.isRequest() {
		return errNotAReply
	}
	r.pos += len(frame)
	msg := &r.request.Message
	var err error
	if msg.Front, msg.Middle, msg.Data, err = p.ParsePayload(frame); err != nil || r.header.Seq <= r.seq {
		return err
	}
	msg.Buffer = nil
	var t target
	if err := r.route(&t, msg); err != nil {
		return err
	}
	if t.borrow && len(msg.Data) > 0 {
		msg.Buffer = r.link.session.m.receiveBuffer(len(msg.Data))
		msg.Data = msg.Buffer.Bytes()[:copy(msg.Buffer.Bytes(), msg.Data)]
	}
	r.deliver(&t, msg)
	return nil
}

func (r *reader) parseHeader(frame []byte) error {
	h := &r.header
	if err := r.preamble.ParseHeader(frame, h); err != nil {
		return err
	}
	if s := r.link.session; s.ceph {
		h.Kind, h.Timeout, h.Flags = wire.KindOneWay, 0, 0
		if !r.link.acks {
			return nil
		}
	} else if h.Kind > wire.KindCancel {
		return violation("a message of kind %d", h.Kind)
	}
	r.ack = max(r.ack, h.Ack)
	return nil
}

func (r *reader) isRequest() bool { return r.header.Kind <= wire.KindCall }

func (r *reader) controlFrame(frame []byte) error {
	l, tag, count := r.link, r.preamble.Tag, 1
	s := l.session
	switch {
	case tag >= wire.TagKeepalive && tag <= wire.TagAck:
	case tag == wire.TagGoodbye && !s.ceph:
	case (tag == wire.TagGrant || tag == wire.TagDemand) && !s.ceph:
		count = 3
	default:
		return violation("a frame with tag %d", tag)
	}
	payload, err := r.preamble.First(frame)
	if err != nil {
		return err
	}
	words, err := wire.ParseWords(payload, count)
	if err != nil {
		return err
	}
	if tag == wire.TagAck {
		r.ack = max(r.ack, words[0])
		return nil
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if r.commit(); s.link != l {
		return nil
	}
	switch tag {
	case wire.TagKeepalive:
		r.requests = r.requests || words[0] != 0 // somebody is measuring
		if len(l.control) < maxControl {
			l.appendAck()
			l.control = wire.AppendWords(l.control, wire.TagKeepaliveAck, words[0])
		}
	case wire.TagKeepaliveAck:
		r.keepaliveAnswered(keepaliveID(words[0]))
	case wire.TagGrant:
		return s.onGrant(words)
	case wire.TagDemand:
		r.requests = true
		return s.onDemand(words)
	case wire.TagGoodbye:
		s.goodbye(words[0])
	}
	return nil
}
