package stream

import (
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
	peerClosed atomic.Bool
	reportedAt time.Time // guarded by readMu
	finishSent bool      // guarded by the post lock
}

var (
	errAborted    = errors.New("aborted by this end")
	errPeerClosed = fmt.Errorf("closed by the peer: %w", syscall.EPIPE)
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
		s.writeErr = socket.ErrWriteShut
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
	s.readDeadline.Close()
	s.writeDeadline.Close()
	s.wakeReaders()
	s.wakeWriter()
	return true
}

// hangUpIfDone ends a stream whose peer has closed, once nothing more is needed from that peer.
func (s *Stream) hangUpIfDone() {
	s.inMu.Lock()
	done := s.peerClosed.Load() && (s.closed.Load() || s.completeLocked() && s.unpulled == 0)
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
	for record := make([]byte, noticeSize); ; {
		_, err := io.ReadFull(s.socket, record)
		switch {
		case err == nil:
			err = s.noticed(notice(record[0]), binary.LittleEndian.Uint32(record[1:]))
		case err == io.EOF || err == io.ErrUnexpectedEOF || errors.Is(err, syscall.ECONNRESET):
			err = socket.ErrHungUp
		}
		if err != nil {
			s.link.Retire(err)
			return
		}
	}
}

// reportProgress keeps a peer that has closed from giving up on a slow reader. It needs readMu.
func (s *Stream) reportProgress() {
	if s.peerClosed.Load() && time.Since(s.reportedAt) > socket.Linger/10 {
		s.reportedAt = time.Now()
		s.notify(noticeReading, 0)
	}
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
	case noticeReading:
		if !s.closed.Load() {
			return violation("it reports progress to a stream that is not closed")
		}
		return s.socket.SetReadDeadline(time.Now().Add(socket.Linger))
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
	s.finished, s.finalCount = true, count
	s.inMu.Unlock()
	if closed {
		s.peerClosed.Store(true)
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
	if s.returnTimer != nil {
		s.returnTimer.Stop()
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
