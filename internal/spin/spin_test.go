package spin

import (
	"testing"
	"time"
)

// fail plays one wait in which nothing comes, and reports whether it spun.
func fail(p *Policy) (spun bool) {
	var w Wait
	for advice := p.Begin(); advice != Sleep; advice = p.Next(&w) {
		spun = true
	}
	return spun
}

func TestSpinningBacksOffWhileItFailsAndResumesWhenItPays(t *testing.T) {
	p, spins := New(true, time.Microsecond, 10*time.Microsecond), 0
	const waits = 20 * maxBackoff
	for range waits {
		if fail(&p) {
			spins++
		}
	}
	if spins < 20 || spins > 30 || p.Pays() {
		t.Errorf("%d of %d fruitless waits spun", spins, waits)
	}
	for p.Begin() == Sleep {
		continue
	}
	if p.Succeeded(); !p.Pays() || p.Begin() == Sleep {
		t.Error("a success did not end the backoff")
	}
}

func TestADisabledPolicyNeverSpins(t *testing.T) {
	if p := New(false, time.Microsecond, time.Second); fail(&p) || p.Pays() {
		t.Error("it spun")
	}
}
