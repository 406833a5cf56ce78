package spin

import (
	"testing"
	"time"
)

// play sends for busy and then waits for idle, for ten seconds. A wait that follows a flood is late.
func play(busy, idle time.Duration) (flooding, late time.Duration) {
	const step = 10 * time.Microsecond
	var f Flood
	for now := time.Second; now < 11*time.Second; now += idle {
		floods := false
		for end := now + busy; now < end; now += step {
			if floods = f.Step(now); floods {
				flooding += step
			}
		}
		if floods {
			now, late = now+floodDelay, late+floodDelay
		}
	}
	return flooding, late
}

func TestOnlyALongRunWithoutPausesIsAFlood(t *testing.T) {
	if flooding, _ := play(time.Second, time.Millisecond); flooding < 9*time.Second {
		t.Errorf("a sender that hardly stops flooded for %v", flooding)
	}
	if flooding, _ := play(100*time.Microsecond, 100*time.Microsecond); flooding > 0 {
		t.Errorf("a sender that is idle half the time flooded for %v", flooding)
	}
	if flooding, _ := play(4*time.Millisecond, time.Second); flooding > 0 {
		t.Errorf("short bursts flooded for %v", flooding)
	}
}

func TestASenderThatWaitsForAnswersLosesLittleTime(t *testing.T) {
	for busy := 20 * time.Microsecond; busy < time.Second; busy *= 2 {
		limit := 10 * time.Second / stopPenalty
		if busy < floodDelay {
			limit = 50 * time.Millisecond
		}
		if _, late := play(busy, 20*time.Microsecond); late > limit {
			t.Errorf("sending for %v at a time lost %v of ten seconds", busy, late)
		}
	}
}
