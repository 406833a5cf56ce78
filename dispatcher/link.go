package dispatcher

import (
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/qp"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// Handler is the owner of a QP. Received and Sent run under the token, and must not wait.
type Handler interface {
	// Received takes over the loans of messages that arrived. batch is reused afterwards.
	Received(batch []verbs.Completion)
	// Sent says that requests have completed. It is called with the post lock held.
	Sent()
	// Ended says that the QP is dead and that nothing more will be received.
	// Every loan must be released before it returns.
	Ended(cause error)
	// Reaped says that the QP is gone. Only if safe can memory that was open to the peer be reused.
	Reaped(safe bool)
}

// Link is a QP whose completions are routed to its Handler.
type Link struct {
	*qp.QP
	Shard *Shard

	handler     Handler
	opened      time.Time
	awaitsEvent bool // the device says when the QP takes no more shared buffers
	retire      sync.Once
	eventOnce   sync.Once
	lastReceive chan struct{}
}

// drainTimeout bounds the wait for a flush, which some devices never finish.
const drainTimeout = 2 * time.Second

// Open makes a QP and routes it to the handler that newHandler returns, before it can receive.
// The link lives until Retire.
func (d *Dispatcher) Open(cfg verbs.QPConfig, newHandler func(*Link) Handler) (*Link, error) {
	d.mu.Lock()
	if d.cause != nil {
		defer d.mu.Unlock()
		return nil, d.cause
	}
	d.live.Add(1)
	d.mu.Unlock()

	s := d.shards[d.nextShard.Add(1)%uint32(len(d.shards))]
	d.slowVerbs <- struct{}{}
	q, err := s.pool.Get(cfg)
	<-d.slowVerbs
	if err != nil {
		d.live.Done()
		return nil, err
	}
	l := &Link{
		QP: q, Shard: s, opened: time.Now(), lastReceive: make(chan struct{}),
		awaitsEvent: d.caps.LastReceiveEvent && cfg.PrivateBuffers == 0,
	}
	l.handler = newHandler(l)
	s.underToken(func() {
		// A receive names only its QP's number, so those of an earlier QP with this number go first.
		s.drain()
		s.routes[l.Number()] = l
	})

	d.mu.Lock()
	defer d.mu.Unlock()
	d.links[l.Number()] = l
	if d.cause != nil {
		l.Retire(d.cause)
	}
	return l, nil
}

// Established says that the link's handshake is over.
func (l *Link) Established() { l.Shard.pool.Refill() }

// Retire ends the link for the first cause given. It never waits, so any goroutine may call it,
// under any lock. The handler hears Ended and then Reaped.
func (l *Link) Retire(cause error) {
	l.retire.Do(func() { go l.reap(cause) })
}

func (l *Link) lastReceiveSeen() { l.eventOnce.Do(func() { close(l.lastReceive) }) }

// reap has a goroutine of its own, so it needs the poller to be neither busy nor idle, and keeps the
// slow verbs off the polling path.
func (l *Link) reap(cause error) {
	s, d := l.Shard, l.Shard.dispatcher
	defer d.live.Done()
	l.awaitDrain(l.Close(cause))
	s.underToken(func() {
		s.drain() // some devices drop a QP's completions with it, and their buffers too
		delete(s.routes, l.Number())
		s.lastRoute = nil
	})
	l.handler.Ended(cause)

	d.mu.Lock()
	delete(d.links, l.Number())
	d.mu.Unlock()
	d.slowVerbs <- struct{}{}
	err := l.Destroy()
	<-d.slowVerbs
	if err != nil {
		d.cfg.Log.Error().Err(err).Msg("a queue pair's buffers are lost, because the device may still use them")
	}
	l.handler.Reaped(err == nil)
}

func (l *Link) awaitDrain(sends <-chan struct{}) {
	d := l.Shard.dispatcher
	var receives <-chan struct{}
	if l.awaitsEvent {
		receives = l.lastReceive
	}
	deadline := time.NewTimer(drainTimeout)
	defer deadline.Stop()
	for sends != nil || receives != nil {
		select {
		case <-sends:
			sends = nil
		case <-receives:
			receives = nil
		case <-d.failed:
			return
		case <-deadline.C:
			d.cfg.Metrics.Add(perf.DrainTimeouts, 1)
			d.cfg.Log.Warn().Str("device", d.caps.Name).Uint32("qp", l.Number()).Int("inflight", l.Inflight()).
				Msg("a dead queue pair did not drain; destroying it")
			return
		}
	}
}
