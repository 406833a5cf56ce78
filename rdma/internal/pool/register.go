package pool

import (
	"slices"

	"github.com/rdmamsgr/rdmamsgr/verbs"
)

type registration struct {
	device verbs.Device
	region verbs.Region
	pinned int // bytes
}

// register gives each block a region of its own, so that no key ever covers two buffers.
// The caller has a QP on device, so Forget does not run meanwhile.
func (p *Pool) register(k *block, device verbs.Device) (verbs.Region, error) {
	k.registering.Lock()
	defer k.registering.Unlock()
	p.mu.Lock()
	i := slices.IndexFunc(k.regions, func(r registration) bool { return r.device == device })
	if i >= 0 {
		defer p.mu.Unlock()
		return k.regions[i].region, nil
	}
	p.mu.Unlock()

	pinned := len(k.mem)
	if device.Caps().Link == verbs.LinkSHM { // a simulated NIC is not bound by memlock
		pinned = 0
	}
	if err := p.pinned.Take(pinned); err != nil {
		return nil, err
	}
	region, err := device.Register(k.mem, verbs.AccessBind)
	if err != nil {
		p.pinned.Give(pinned)
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	k.regions = append(k.regions, registration{device, region, pinned})
	return region, nil
}

// Forget closes every registration with device, which has no QP left.
func (p *Pool) Forget(device verbs.Device) {
	p.sweeping.Lock()
	defer p.sweeping.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	for k := range p.blocks {
		p.deregister(k, device)
	}
}

// deregister closes k's registrations with device, or with all if it is nil, and reports
// whether none is left. It needs the lock while k is listed.
func (p *Pool) deregister(k *block, device verbs.Device) bool {
	k.regions = slices.DeleteFunc(k.regions, func(r registration) bool {
		if device != nil && r.device != device || r.region.Close() != nil {
			return false
		}
		p.pinned.Give(r.pinned)
		return true
	})
	return len(k.regions) == 0
}
