package msgr

import "github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"

// A message is encoded once, into a chunk, and stays there until it is acknowledged:
//
//	queued or exempt --seal--> log, unwritten --write--> log, written --ack--> free
//	                                  ^------------reconnect-------'
//
// Sealing gives it its sequence number and spends the peer's window on it. Until then a message of
// higher priority can pass it, and a call that is cancelled is certainly not delivered.

// run is whole frames that follow each other in one chunk. If the chunk has a body, the run is one
// frame, and the body belongs before its epilogue.
type run struct {
	chunk  *chunk
	frames []byte
	last   uint64 // in the log: the sequence number of its last frame
	exempt bool
}

func (r *run) size() int {
	if r.chunk.body != nil {
		return len(r.frames) + r.chunk.body.Len()
	}
	return len(r.frames)
}

// from is what is left of the run after offset bytes, which never end inside its body.
func (r *run) from(offset int) (head []byte, body *Buffer, tail []byte) {
	body = r.chunk.body
	if body == nil {
		return r.frames[offset:], nil, nil
	}
	split := len(r.frames) - wire.EpilogueSize
	if offset > split {
		return nil, nil, r.frames[offset-body.Len():]
	}
	return r.frames[offset:split], body, r.frames[split:]
}

// frameAt returns the frame at an offset of r.frames, how much of r.frames it takes, and its payload.
func (r *run) frameAt(offset int) (frame wire.Encoded, size, payload int) {
	frame = r.frames[offset:]
	size, payload = frame.Sizes()
	return frame, min(size, len(frame)), payload
}

// outbox is all that a session has yet to send or may have to send again. session.mu guards it.
type outbox struct {
	pool      *chunkPool // fixed
	tailLimit int        // fixed: the largest tail chunk

	preamble wire.PreambleCache
	tail     *chunk // takes the next small frame
	tailEnd  *run   // the queued run that ends where tail is used up to, if known
	tailFor  int    // that run's priority, or exemptLevel

	queued priorityQueue[run]
	exempt deque[run] // replies and cancels, which need no window
	log    deque[run]

	written int    // runs of log that the current stream has taken
	offset  int    // bytes of the next run that it has taken
	seq     uint64 // of the last frame sealed
	acked   uint64

	bytes       int // the cost of all chunks
	exemptBytes int // the part of that which is frames that need no window
}

const (
	exemptLevel = -1
	maxTail     = 64 << 10
)

func (o *outbox) unwritten() bool { return o.written < o.log.len() }
func (o *outbox) unsealed() bool  { return o.exempt.len() > 0 || o.queued.top() != nil }
func (o *outbox) empty() bool     { return o.log.len() == 0 && !o.unsealed() }

// place queues size bytes of the tail chunk, and returns them to be filled in.
func (o *outbox) place(size, level int) []byte {
	c := o.tail
	if c != nil && c.refs == 0 {
		c.used = 0 // still in the cache
	}
	if c == nil || len(c.mem)-c.used < size {
		want := 2 * size
		if c != nil {
			want = max(want, min(2*len(c.mem), o.tailLimit))
		}
		o.dropTail()
		c = o.pool.get(want)
		o.tail = c
		o.bytes += c.cost()
	}
	frame := c.mem[c.used : c.used+size]
	c.used += size
	if r := o.tailEnd; r != nil && o.tailFor == level {
		r.frames = r.frames[:len(r.frames)+size]
		if r.exempt {
			o.exemptBytes += size
		}
	} else {
		o.tailEnd, o.tailFor = o.enqueue(c, frame, level), level
	}
	return frame
}

// enqueue queues one frame. The caller has added c's cost to o.bytes.
func (o *outbox) enqueue(c *chunk, frame []byte, level int) *run {
	r := run{chunk: c, frames: frame, exempt: level == exemptLevel}
	q := &o.exempt
	if r.exempt {
		o.exemptBytes += r.size()
	} else {
		q = o.queued.level(Priority(level))
	}
	c.refs++
	q.push(r)
	o.tailEnd = nil
	return q.at(q.len() - 1)
}

func (o *outbox) dropTail() {
	if c := o.tail; c != nil {
		o.tail, o.tailEnd = nil, nil
		c.refs++
		o.unref(c)
	}
}

func (o *outbox) unref(c *chunk) {
	if c.refs--; c.refs > 0 || c == o.tail {
		return
	}
	o.bytes -= c.cost()
	if c.body != nil {
		c.body.Release()
	}
	o.pool.put(c)
}

func (o *outbox) release(r run) {
	if r.exempt {
		o.exemptBytes -= r.size()
	}
	o.unref(r.chunk)
}

// sealed moves the first n bytes of q's first run to the log, and drops the skip bytes after them.
func (o *outbox) sealed(q *deque[run], n, skip int) {
	r := q.at(0)
	if n > 0 {
		r.chunk.refs++
		o.log.push(run{chunk: r.chunk, frames: r.frames[:n], last: o.seq, exempt: r.exempt})
	}
	if r.frames = r.frames[n+skip:]; len(r.frames) == 0 {
		if r == o.tailEnd {
			o.tailEnd = nil
		}
		o.unref(q.pop().chunk)
	}
}

// advance notes that the stream has taken n more bytes of the log.
func (o *outbox) advance(n int) {
	for o.offset += n; o.unwritten(); o.written++ {
		size := o.log.at(o.written).size()
		if o.offset < size {
			return
		}
		o.offset -= size
	}
}

// trim frees the runs that are acknowledged, and reports whether there were any.
func (o *outbox) trim() bool {
	before := o.written
	for o.written > 0 && o.log.at(0).last <= o.acked {
		o.release(o.log.pop())
		o.written--
	}
	return o.written != before
}

// rewind prepares for a new stream, on which exactly the frames after o.acked are written again.
func (o *outbox) rewind() {
	o.written = o.log.len()
	o.trim()
	o.written, o.offset = 0, 0
	for o.log.len() > 0 {
		r := o.log.at(0)
		frame, size, _ := r.frameAt(0)
		if frame.Seq() > o.acked {
			return
		}
		r.frames = r.frames[size:]
		if r.exempt {
			o.exemptBytes -= size
		}
	}
}

// dropWritten empties the log and the exempt queue, which mean nothing to a peer that lost the
// session. It returns how many one-way messages were not acknowledged.
func (o *outbox) dropWritten() int {
	o.rewind()
	o.seq, o.acked = 0, 0
	return o.drop(&o.log) + o.drop(&o.exempt)
}

// dropQueued is dropWritten for the messages that are not sealed.
func (o *outbox) dropQueued() (oneWay int) {
	for q := o.queued.top(); q != nil; q = o.queued.top() {
		oneWay += o.drop(q)
	}
	o.dropTail()
	return oneWay
}

func (o *outbox) drop(q *deque[run]) (oneWay int) {
	o.tailEnd = nil
	for q.len() > 0 {
		r := q.pop()
		for offset := 0; offset < len(r.frames); {
			frame, size, _ := r.frameAt(offset)
			if frame.Kind() == wire.KindOneWay {
				oneWay++
			}
			offset += size
		}
		o.release(r)
	}
	return oneWay
}

// shrink returns the memory of an idle session.
func (o *outbox) shrink() {
	if o.empty() {
		o.dropTail()
		o.log.shrink()
		o.exempt.shrink()
		o.queued.shrink()
	}
}
