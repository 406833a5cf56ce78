package stream

import (
	"time"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/qp"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/pool"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

const (
	// pieceSize is the size of one READ on a NIC.
	pieceSize = 256 << 10
	// maxPieces bounds one plan.
	maxPieces = 128
)

// filling is a position in the buffers that ReadBuffer fills.
type filling struct {
	buffers []*pool.Buffer // the first has room, or there are none
	at      int
}

func (f *filling) full() bool   { return len(f.buffers) == 0 }
func (f *filling) room() []byte { return f.buffers[0].Bytes()[f.at:] }

func (f *filling) advance(n int) {
	for f.at += n; !f.full() && f.at == f.buffers[0].Len(); {
		f.buffers, f.at = f.buffers[1:], 0
	}
}

// ReadBuffer fills the buffers in turn, through sum, which may be nil. After an error
// the stream's position is unknown, so it is aborted.
func (s *Stream) ReadBuffer(sum Summer, buffers ...*pool.Buffer) error {
	s.readMu.Lock()
	defer s.readMu.Unlock()
	f := filling{buffers: buffers}
	f.advance(0)
	if err := s.readBlocked(); err != nil || f.full() {
		return err
	}
	if err := s.await(); err != nil {
		return err
	}
	for !f.full() {
		if err := s.readPart(&f, sum); err != nil {
			s.Abort()
			return err
		}
	}
	return nil
}

func (s *Stream) readPart(f *filling, sum Summer) error {
	if err := s.awaitMore(); err != nil {
		return err
	}
	into := f.room()
	if !s.atAnnouncement() {
		f.advance(s.copyOut(into, sum))
		return nil
	}
	head, err := s.announcedRest()
	if err != nil {
		return err
	}
	if s.pullCount++; s.pullCount%sampleEvery == 1 {
		defer func(began time.Time) { s.env.Metrics.Observe(perf.PullTime, time.Since(began)) }(time.Now())
	}
	if !s.caps.Immediate && len(s.staged) == 0 {
		if s.plan(*f, *head); len(s.pieces) > 0 {
			defer clear(s.pieces)
			return s.pullPieces(f, sum)
		}
	}
	n, err := s.pullBytes(into, sum)
	f.advance(n)
	return err
}

// piece is a READ straight into a caller's buffer.
type piece struct {
	buffer *pool.Buffer
	region verbs.Region
	data   []byte
	from   verbs.Remote
	end    qp.Seq // once it is posted
}

// plan sets s.pieces to what a NIC can write to f's buffers from a, the announcement at the head of
// the queue, and from those that have arrived right behind it.
func (s *Stream) plan(f filling, a announcement) {
	s.pieces = s.pieces[:0]
	var p piece
	for taken := 1; !f.full() && len(s.pieces) < maxPieces; {
		ok := true
		if a.length == 0 {
			a, ok = s.announcementAt(taken)
			taken++
		}
		if b := f.buffers[0]; ok && b != p.buffer {
			p.buffer = b
			if ok = b.From(s.env.Pool); ok {
				p.region, ok = s.regionOf(b)
			}
		}
		if !ok {
			return
		}
		p.data = f.room()[:min(len(f.room()), a.length, pieceSize)]
		p.from = a.take(len(p.data))
		s.pieces = append(s.pieces, p)
		f.advance(len(p.data))
	}
}

// announcementAt returns the unread segment with that index, if it is a valid announcement.
func (s *Stream) announcementAt(i int) (announcement, bool) {
	if s.next+i >= len(s.queue) {
		s.inMu.Lock()
		s.mergeLocked()
		s.inMu.Unlock()
	}
	if i += s.next; i >= len(s.queue) || s.queue[i].kind != kindBuffer {
		return announcement{}, false
	}
	return parseAnnouncement(s.queue[i].data)
}

// pullPieces keeps READs posted, and sums each piece while the later ones are on their way.
// Each READ holds a reference, so a caller that gives up can release its buffers at once.
func (s *Stream) pullPieces(f *filling, sum Summer) error {
	const signalEvery = 4
	spin := !s.caps.Software || len(s.pieces) == 1 // such a device needs the processor itself
	posted := 0
	for next := range s.pieces {
		err := s.awaitSends(spin, func() bool {
			if posted-next <= maxReads/2 {
				for ; posted < min(len(s.pieces), next+maxReads) && s.slotsLocked() > verbs.SendDepth-1-2*maxReads; posted++ {
					s.queuePieceLocked(&s.pieces[posted], sum != nil || (posted+1)%signalEvery == 0)
				}
			}
			return next < posted && s.link.Done(s.pieces[next].end)
		})
		if err == nil {
			_, err = s.announcedRest()
		}
		if err != nil {
			return err
		}
		n := len(s.pieces[next].data)
		s.rest.take(n)
		s.advancePull(n)
		if f.advance(n); sum != nil {
			sum.Add(s.pieces[next].data)
		}
	}
	return nil
}

func (s *Stream) queuePieceLocked(p *piece, signalled bool) {
	p.buffer.Retain()
	s.link.Queue(verbs.Work{Op: verbs.OpRead, Signalled: signalled, Data: p.data, Region: p.region, Remote: p.from}, p.buffer)
	p.end = s.link.Next()
}
