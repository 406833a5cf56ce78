package spin

import "time"

// Flood tells when a sender has gone on for so long, with so few pauses, that it should wake no
// thread until it stops. The price is a delay of up to floodDelay at the end. A sender that stops in
// order to wait for answers would pay that again and again, so each stop has to be earned.
type Flood struct {
	last   time.Duration
	earned time.Duration // time spent sending, less what the pauses took
	lasted time.Duration // time spent flooding since the last stop
	doubt  uint          // stops in a row that came at once
}

const (
	floodGap    = 50 * time.Microsecond // a longer one is a pause
	floodStop   = 500 * time.Microsecond
	floodDelay  = 2 * time.Millisecond
	floodAfter  = 5 * time.Millisecond
	maxEarned   = 50 * time.Millisecond
	stopPenalty = 8
	maxDoubt    = 8
)

// Step notes one more batch at now, on any monotonic clock, and reports whether it is part of a flood.
func (f *Flood) Step(now time.Duration) bool {
	switch gap := now - f.last; {
	case gap <= floodGap:
		if f.flooding() {
			f.lasted += gap
		}
		f.earned = min(f.earned+gap, maxEarned)
	case gap > floodStop && f.flooding():
		if f.doubt = min(f.doubt+1, maxDoubt); f.lasted > floodDelay {
			f.doubt = 0
		}
		f.earned, f.lasted = max(f.earned-gap, 0)-stopPenalty*min(gap, floodDelay)<<f.doubt, 0
	case f.earned > 0:
		f.earned = max(f.earned-gap, 0)
	}
	f.last = now
	return f.flooding()
}

func (f *Flood) flooding() bool { return f.earned >= floodAfter }

// Paused reports that too long has passed since the last Step.
func (f *Flood) Paused(now time.Duration) bool { return now-f.last > floodGap }
