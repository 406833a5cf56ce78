package msgr

import "github.com/rdmamsgr/rdmamsgr/perf"

// sampleEvery is how many events share one reading of the clock.
const sampleEvery = 256

// sampler counts events, and picks those to time.
type sampler int64

// start returns the time if this event is to be timed, and otherwise zero.
func (s *sampler) start(m *Messenger) instant {
	if *s++; *s%sampleEvery != 0 {
		return 0
	}
	return m.now()
}

// estimate returns the time since a sampler's start, scaled to stand for the events not timed.
func (m *Messenger) estimate(start instant) instant {
	if start == 0 {
		return 0
	}
	return sampleEvery * (m.now() - start)
}

// sessionStats is a session's counters. session.mu guards it.
type sessionStats struct {
	sent, received                                int64
	bytesSent, bytesReceived                      int64
	encryptedSent, encryptedReceived              int64
	replayed, dropped, checksummed                int64
	callsReplied, callsNotDelivered, callsUnknown int64
	queueStalls, windowStalls                     int64
	sendTime, receiveTime, handlerTime            instant
	writes, acks                                  sampler
	queuedAt                                      instant // of a sampled message that is not yet sealed
}

func (st *sessionStats) addArrivals(a *arrivals, encrypted bool) {
	st.received += int64(a.messages)
	st.bytesReceived += int64(a.bytes)
	st.receiveTime += a.busyTime
	st.handlerTime += a.handlerTime
	if encrypted {
		st.encryptedReceived += int64(a.bytes)
	}
}

// Count implements perf.Source.
func (s *session) Count(c *perf.Counts) {
	s.mu.Lock()
	defer s.mu.Unlock()
	st := &s.stats
	c[perf.MessagesSent] += st.sent
	c[perf.MessagesReceived] += st.received
	c[perf.MessageBytesSent] += st.bytesSent
	c[perf.MessageBytesReceived] += st.bytesReceived
	c[perf.EncryptedBytesSent] += st.encryptedSent
	c[perf.EncryptedBytesReceived] += st.encryptedReceived
	c[perf.MessageWrites] += int64(st.writes)
	c[perf.MessagesReplayed] += st.replayed
	c[perf.MessagesDropped] += st.dropped
	c[perf.ChecksumBytes] += st.checksummed
	c[perf.CallsReplied] += st.callsReplied
	c[perf.CallsNotDelivered] += st.callsNotDelivered
	c[perf.CallsUnknown] += st.callsUnknown
	c[perf.SendQueueStalls] += st.queueStalls
	c[perf.WindowStalls] += st.windowStalls
	c[perf.SendBusyTime] += int64(st.sendTime)
	c[perf.ReceiveBusyTime] += int64(st.receiveTime)
	c[perf.FastHandlerBusyTime] += int64(st.handlerTime)
	c[perf.CallsPending] += int64(s.calls.pending)
	c[perf.SendQueueBytes] += int64(s.out.bytes)
	c[perf.DispatchQueueLength] += s.window.held.messages
	c[perf.DispatchBytes] += s.window.held.bytes
	if s.ended == nil {
		c[perf.Sessions]++
	}
	if s.link != nil {
		c[perf.ConnectionsActive]++
	}
}
