package msgr

import (
	"math/bits"
	"sync"

	"github.com/rdmamsgr/rdmamsgr/msgr/internal/wire"
)

// chunk is heap memory that is used again, so that a message costs neither an allocation nor the
// zeroing of one. For sending it holds encoded frames, and its session's lock guards it.
type chunk struct {
	mem   []byte
	class int

	used int
	refs int     // runs that point into mem
	body *Buffer // the data of the chunk's only frame, if that is not in mem

	preamble wire.PreambleCache // of that only frame
}

// cost is what c counts against the send queue.
func (c *chunk) cost() int {
	if c.body != nil {
		return len(c.mem) + c.body.Len()
	}
	return len(c.mem)
}

const (
	minChunkShift = 9
	numClasses    = 4 * (32 - minChunkShift)
)

// chunkPool has four sizes for each power of two. The garbage collector empties it when it is idle.
type chunkPool struct{ classes [numClasses]sync.Pool }

func (p *chunkPool) get(n int) *chunk {
	last := max(n-1, 1<<minChunkShift)
	shift := bits.Len(uint(last)) - 3
	quarters := last >> shift // 4 to 7
	class := 4*(shift+2-minChunkShift) + quarters - 4
	if c, ok := p.classes[class].Get().(*chunk); ok {
		return c
	}
	return &chunk{mem: make([]byte, (quarters+1)<<shift), class: class}
}

func (p *chunkPool) put(c *chunk) {
	c.used, c.body = 0, nil
	p.classes[c.class].Put(c)
}
