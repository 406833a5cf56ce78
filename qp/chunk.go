package qp

import (
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

const (
	// ChunkSize is the size of a send buffer: one full message.
	ChunkSize  = verbs.BaseCost
	slabChunks = 16
	slabSize   = slabChunks * ChunkSize
	// keptSlabs stay registered when they are free, so that a steady load registers nothing.
	keptSlabs  = 4
	sweepEvery = 2 * time.Second
)

// Chunk is a registered buffer. It is free, then taken and filled by a writer, then held by a
// request, and free again when a completion covers that request.
type Chunk struct {
	Mem   []byte
	slab  *slab
	owner *QP
	spare bool // the owner's own, as opposed to borrowed
}

// Region is the chunk's registration.
func (c *Chunk) Region() verbs.Region { return c.slab.region }

// Release implements Hold. It needs the owner's post lock.
func (c *Chunk) Release() {
	if c.spare {
		c.owner.spare = c
	} else {
		c.owner.pool.chunks.put(c)
	}
}

// TakeChunk returns a chunk, or nil if the caller must wait for one of this QP's requests to
// complete. Each QP has one chunk of its own, so it never waits for another QP. Only with mayGrow
// does it register memory, which the poller must not wait for. It needs the post lock.
func (q *QP) TakeChunk(mayGrow bool) *Chunk {
	c := q.spare
	if c != nil {
		q.spare = nil
	} else if c = q.pool.chunks.borrow(mayGrow); c != nil {
		c.owner = q
	}
	return c
}

func (q *QP) dropSpare() {
	if q.spare != nil {
		q.pool.chunks.put(q.spare)
		q.spare = nil
		q.pool.chunks.trim(keptSlabs)
	}
}

// Chunks is the send buffers of one device. It is safe for concurrent use.
type Chunks struct {
	device      verbs.Device
	budget      *verbs.Budget
	maxBorrowed int
	trimming    sync.Mutex // so that Close waits for a trim

	mu       sync.Mutex // guards what follows
	slabs    []*slab
	free     []*Chunk
	borrowed int
	sweeper  *time.Timer // set while a burst may leave slabs behind
}

type slab struct {
	mem    []byte
	region verbs.Region
	taken  int
}

// NewChunks returns an empty set that grows within budget. Busy QPs borrow at most an eighth of it.
func NewChunks(device verbs.Device, budget *verbs.Budget) *Chunks {
	return &Chunks{device: device, budget: budget, maxBorrowed: budget.Limit() / 8 / ChunkSize}
}

func (p *Chunks) takeSpare() (*Chunk, error) {
	for {
		p.mu.Lock()
		c := p.popLocked()
		p.mu.Unlock()
		if c != nil {
			c.spare = true
			return c, nil
		}
		if err := p.grow(); err != nil {
			return nil, err
		}
	}
}

func (p *Chunks) borrow(mayGrow bool) *Chunk {
	for {
		p.mu.Lock()
		allowed := p.borrowed < p.maxBorrowed
		var c *Chunk
		if allowed {
			if c = p.popLocked(); c != nil {
				p.borrowed++
			}
		}
		p.mu.Unlock()
		if c != nil || !allowed || !mayGrow || p.grow() != nil {
			return c
		}
	}
}

func (p *Chunks) popLocked() *Chunk {
	last := len(p.free) - 1
	if last < 0 {
		return nil
	}
	c := p.free[last]
	p.free = p.free[:last]
	c.slab.taken++
	return c
}

func (p *Chunks) put(c *Chunk) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !c.spare {
		p.borrowed--
	}
	c.owner, c.spare = nil, false
	c.slab.taken--
	p.free = append(p.free, c)
}

func (p *Chunks) grow() error {
	if err := p.budget.Take(slabSize); err != nil {
		return err
	}
	mem, err := verbs.Map(slabSize)
	if err != nil {
		p.budget.Give(slabSize)
		return err
	}
	region, err := p.device.Register(mem, verbs.AccessLocal)
	if err != nil {
		p.budget.Give(slabSize)
		return errors.Join(err, verbs.Unmap(mem))
	}
	s := &slab{mem: mem, region: region}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.slabs = append(p.slabs, s); len(p.slabs) > keptSlabs && p.sweeper == nil {
		p.sweeper = time.AfterFunc(sweepEvery, p.sweep)
	}
	for piece := range slices.Chunk(mem, ChunkSize) {
		p.free = append(p.free, &Chunk{Mem: piece, slab: s})
	}
	return nil
}

func (p *Chunks) sweep() {
	p.mu.Lock()
	if p.borrowed > 0 {
		p.sweeper.Reset(sweepEvery)
	} else {
		p.sweeper = nil
	}
	p.mu.Unlock()
	p.trim(keptSlabs)
}

// trim frees all but keep of the slabs that have no chunk in use.
func (p *Chunks) trim(keep int) {
	p.trimming.Lock()
	defer p.trimming.Unlock()
	var unused []*slab
	p.mu.Lock()
	if len(p.free) == len(p.slabs)*slabChunks { // no QP is left
		keep = 0
	}
	p.slabs = slices.DeleteFunc(p.slabs, func(s *slab) bool {
		if s.taken > 0 {
			return false
		}
		if keep--; keep >= 0 {
			return false
		}
		unused = append(unused, s)
		return true
	})
	if len(unused) > 0 {
		p.free = slices.DeleteFunc(p.free, func(c *Chunk) bool { return slices.Contains(unused, c.slab) })
	}
	p.mu.Unlock()
	for _, s := range unused {
		if s.region.Close() == nil && verbs.Unmap(s.mem) == nil { // else it stays charged
			p.budget.Give(slabSize)
		}
	}
}

// Close frees the chunks once every QP is destroyed.
func (p *Chunks) Close() { p.trim(0) }

// Count implements perf.Source.
func (p *Chunks) Count(c *perf.Counts) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c[perf.TxChunksInUse] += int64(len(p.slabs)*slabChunks - len(p.free))
}
