package stream

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/socket"
)

const (
	// noticeTimeout is far longer than a peer needs that reads its socket at all.
	noticeTimeout = time.Second
)

// ending is how a stream closes. The closer says how many messages it sent, and keeps its QP until
// the peer, which then has them all, hangs up.
type ending struct {
	closed     atomic.Bool
	finishSent bool // guarded by the post lock
}

var (
	errAborted    = errors.New("aborted by this end")
	errHungUp     = errors.New("the peer went away without closing")
	errPeerClosed = fmt.Errorf("closed by the peer: %w", syscall.EPIPE)
	errWriteShut  = fmt.Errorf("write after CloseWrite: %w", syscall.EPIPE)
)

func lost(cause error) error {
	if cause == errPeerClosed {
		return cause
	}
	return socket.Lost(cause)
}

// CloseWrite gives the peer EOF after what has been written.
func (s *Stream) CloseWrite() error {
	if s.closed.Load() {
		return net.ErrClosed
	}
	s.finish(noticeFinish)
	return nil
}

func (s *Stream) finish(how notice) (undelivered bool) {
	s.link.Lock()
	if s.link.Err() == nil {
		s.queueHeldLocked()
		_ = s.ringLocked() // an error ends the stream, and the peer sees that messages are missing
	}
	repeated := s.finishSent && how == noticeFinish
	s.finishSent = true
	if s.writeErr == nil {
		s.writeErr = errWriteShut
	}
	s.wakeWriterLocked()
	count := uint32(s.messagesOut)
	undelivered = s.link.Inflight() > 0 && s.announced == s.returned
	s.link.Unlock()
	if !repeated {
		s.notify(how, count)
	}
	return undelivered
}

// Close ends the stream. What has been written still arrives.
func (s *Stream) Close() error {
	if !s.shutLocally() {
		return net.ErrClosed
	}
	_ = s.socket.SetReadDeadline(time.Now().Add(socket.Linger))
	undelivered := s.finish(noticeClose)
	s.hangUpIfDone()
	if undelivered { // the process may be about to exit
		socket.Await(s.dead, socket.CloseWait)
	}
	return nil
}

// Abort ends the stream at once.
func (s *Stream) Abort() {
	s.shutLocally()
	s.link.Retire(errAborted)
}

func (s *Stream) shutLocally() (first bool) {
	if s.closed.Swap(true) {
		return false
	}
	s.readDeadline.Set(time.Time{})
	s.writeDeadline.Set(time.Time{})
	s.wakeReaders()
	s.wakeWriter()
	return true
}

// hangUpIfDone ends a stream whose peer has closed, once nothing more is needed from that peer.
func (s *Stream) hangUpIfDone() {
	s.inMu.Lock()
	done := s.peerClosed && (s.closed.Load() || s.completeLocked() && s.unpulled == 0)
	s.inMu.Unlock()
	if done {
		s.link.Retire(errPeerClosed)
	}
}

func (s *Stream) notify(n notice, value uint32) {
	s.noticeMu.Lock()
	defer s.noticeMu.Unlock()
	if s.socket == nil {
		return
	}
	_ = s.socket.SetWriteDeadline(time.Now().Add(noticeTimeout))
	if _, err := s.socket.Write(binary.LittleEndian.AppendUint32([]byte{byte(n)}, value)); errors.Is(err, os.ErrDeadlineExceeded) {
		s.link.Retire(violation("it does not read its socket"))
	} // after any other error, watch reads what the peer last said and then meets it too
}

// watch reads the socket, whose end is the sign that the peer is gone.
func (s *Stream) watch() {
	select {
	case <-s.dead: // before Start, so Ended found no socket to close
		s.socket.Abort()
	default:
	}
	var (
		record   [noticeSize]byte
		got      int
		returned uint16
	)
	for {
		n, err := io.ReadFull(s.socket, record[got:])
		switch got += n; {
		case err == nil:
			got = 0
			err = s.noticed(notice(record[0]), binary.LittleEndian.Uint32(record[1:]))
		case errors.Is(err, os.ErrDeadlineExceeded) && s.stillPulling(&returned):
			err = s.socket.SetReadDeadline(time.Now().Add(socket.Linger))
		case err == io.EOF || err == io.ErrUnexpectedEOF || errors.Is(err, syscall.ECONNRESET):
			err = errHungUp
		}
		if err != nil {
			s.link.Retire(err)
			return
		}
	}
}

func (s *Stream) stillPulling(returned *uint16) bool {
	s.link.Lock()
	defer s.link.Unlock()
	moved := *returned != s.returned
	*returned = s.returned
	return moved
}

func (s *Stream) noticed(n notice, value uint32) error {
	switch n {
	case noticeFinish, noticeClose:
		return s.peerFinished(value, n == noticeClose)
	case noticeRecall:
		s.forfeit()
		return nil
	case noticeForfeit:
		return s.forfeited(value)
	}
	return violation("a notice of kind %d is unknown", n)
}

func (s *Stream) peerFinished(count uint32, closed bool) error {
	s.inMu.Lock()
	if int32(count-uint32(s.messagesIn)) < 0 || s.finished && count != s.finalCount {
		s.inMu.Unlock()
		return violation("its count of messages is wrong")
	}
	if !s.finished {
		s.env.Metrics.Add(perf.RxFins, 1)
	}
	s.finished, s.finalCount, s.peerClosed = true, count, s.peerClosed || closed
	s.inMu.Unlock()
	if closed {
		s.link.Lock()
		s.writeErr = errPeerClosed
		s.wakeWriterLocked()
		s.link.Unlock()
	}
	s.wakeReaders()
	s.hangUpIfDone()
	s.link.Shard.Expect() // for the last messages, if they are still on their way
	return nil
}

// Ended implements dispatcher.Handler.
func (h *handler) Ended(cause error) {
	s := (*Stream)(h)
	s.cause = cause
	close(s.dead)
	s.noticeMu.Lock()
	if s.socket != nil {
		s.socket.Abort() // it carries nothing that is still needed
	}
	s.noticeMu.Unlock()

	s.link.Lock()
	if s.held != nil {
		s.held.Release()
		s.held = nil
	}
	s.wakeWriterLocked()
	s.link.Unlock()
	s.inMu.Lock()
	if s.readErr == nil {
		s.readErr = lost(cause)
	}
	s.inMu.Unlock()
	s.wakeReaders()
	s.keepUnread()
}

// keepUnread moves what has arrived to the heap, so that the QP need not wait for a slow reader.
func (s *Stream) keepUnread() {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	s.inMu.Lock()
	s.queue, s.fresh = append(s.queue, s.fresh...), nil
	s.inMu.Unlock()
	for i := s.next; i < len(s.queue); i++ {
		seg := &s.queue[i]
		if s.closed.Load() {
			seg.data = nil
		}
		seg.data = bytes.Clone(seg.data)
		if seg.loan != 0 {
			s.consumed = append(s.consumed, seg.loan)
		}
		seg.loan, seg.cost = 0, 0
	}
	s.link.Shard.Release(s.consumed)
	s.consumed, s.freed = nil, 0
	s.releaseConsumed()
}

// Reaped implements dispatcher.Handler.
func (h *handler) Reaped(safe bool) {
	s := (*Stream)(h)
	if safe {
		s.releaseLent()
	}
	s.dropRoom()
	s.env.Metrics.Detach(s)
	close(s.reaped)
}
