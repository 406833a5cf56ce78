package perf

import (
	"math/bits"
	"sync/atomic"
	"time"
)

// Timing names a latency histogram.
type Timing uint8

// The timings. Those of each message are sampled by whoever observes them.
const (
	DialTime Timing = iota
	CreditWaitTime
	PullTime
	SendQueueTime
	AckTime
	CallTime
	HandlerTime
	DispatchQueueTime
	KeepaliveTime
	numTimings
)

var timingTable = [numTimings]info{
	DialTime:          {name: "dial_duration_seconds", help: "Time to set up a dialled stream."},
	CreditWaitTime:    {name: "credit_wait_seconds", help: "Time a writer waited for credit (sampled)."},
	PullTime:          {name: "pull_duration_seconds", help: "Time of one pull from a peer's pool buffers (sampled)."},
	SendQueueTime:     {name: "msgr_send_queue_seconds", help: "Time from queueing a message to writing it (sampled)."},
	AckTime:           {name: "msgr_ack_handling_seconds", help: "Time to process an acknowledgement (sampled)."},
	CallTime:          {name: "msgr_call_duration_seconds", help: "Time from a call to its reply (sampled)."},
	HandlerTime:       {name: "msgr_handler_duration_seconds", help: "Time in a handler (sampled)."},
	DispatchQueueTime: {name: "msgr_dispatch_queue_seconds", help: "Time a message waited for a queued handler (sampled)."},
	KeepaliveTime:     {name: "msgr_keepalive_round_trip_seconds", help: "Round trip of a keepalive."},
}

// Bucket i ends at firstBucket << i, which reaches from 250 ns to about 8 s.
const (
	firstBucket = 250 * time.Nanosecond
	numBuckets  = 26
)

type histogram struct {
	buckets [numBuckets + 1]atomic.Uint64 // the last has no upper bound
	sum     atomic.Int64                  // nanoseconds
}

// Observe records one duration. It costs two shared atomics, so callers sample.
func (s *Set) Observe(t Timing, d time.Duration) {
	h := &s.timings[t]
	h.buckets[min(bits.Len64(uint64(max(d-1, 0)/firstBucket)), numBuckets)].Add(1)
	h.sum.Add(int64(d))
}
