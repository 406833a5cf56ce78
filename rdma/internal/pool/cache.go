package pool

import (
	"slices"
	"time"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// sweepEvery is how often cached blocks are looked at. One that two sweeps find unused goes back to
// the system. With nothing cached there is no timer.
const sweepEvery = 2 * time.Second

func (p *Pool) cacheLocked(k *block) {
	k.stale = false
	p.cached[len(k.mem)] = append(p.cached[len(k.mem)], k)
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(sweepEvery, p.sweep)
	}
}

// sweep does the slow part without the lock, which a poller takes to release a buffer.
func (p *Pool) sweep() {
	p.sweeping.Lock()
	defer p.sweeping.Unlock()
	for _, k := range p.takeStale() {
		if p.release(k) {
			p.mu.Lock()
			p.reuseLocked(k)
			p.mu.Unlock()
		}
	}
}

func (p *Pool) takeStale() (stale []*block) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for class, free := range p.cached {
		p.cached[class] = slices.DeleteFunc(free, func(k *block) bool {
			if k.stale {
				delete(p.blocks, k)
				stale = append(stale, k)
				return true
			}
			k.stale = true
			return false
		})
		if len(p.cached[class]) == 0 {
			delete(p.cached, class)
		}
	}
	if len(p.cached) == 0 {
		p.sweeper = nil
	} else {
		p.sweeper.Reset(sweepEvery)
	}
	return stale
}

// Unpin closes the registrations of cached blocks, of about size bytes, and reports whether there
// were any.
func (p *Pool) Unpin(size int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	freed := 0
	for k, buffer := range p.blocks {
		if freed < size && buffer == nil && len(k.regions) > 0 && p.deregister(k, nil) {
			freed += len(k.mem)
		}
	}
	return freed > 0
}

// Reclaim frees cached blocks, of about size bytes, and reports whether there were any.
func (p *Pool) Reclaim(size int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.evictLocked(size)
}

func (p *Pool) evictLocked(size int) bool {
	freed := 0
	for class, free := range p.cached {
		for ; len(free) > 0 && freed < size; free = free[1:] {
			p.freeLocked(free[0])
			freed += class
		}
		p.cached[class] = free
	}
	for ; len(p.quarantine) > 0 && freed < size; p.quarantine = p.quarantine[1:] {
		freed += len(p.quarantine[0].mem)
		p.freeLocked(p.quarantine[0])
	}
	return freed > 0
}

func (p *Pool) freeLocked(k *block) {
	delete(p.blocks, k)
	if p.release(k) {
		p.reuseLocked(k)
	}
}

// release returns the pages of a block that is no longer listed. If a device will not let go of it,
// it stays charged and unused.
func (p *Pool) release(k *block) bool {
	if !p.deregister(k, nil) {
		return false
	}
	if p.debug {
		unprotect(k.mem)
	}
	verbs.Decommit(k.mem)
	return true
}

func (p *Pool) reuseLocked(k *block) {
	p.unused.give(k.start, len(k.mem))
	p.budget.Give(len(k.mem))
}
