package perf

// Metric names a counter or a gauge.
type Metric uint8

// The metrics of streams and the layers below them. The table says what each means.
const (
	Polling Metric = iota
	Sleeps
	Wakeups
	PolledByWaiter
	PolledByDispatcher
	TxCompletions
	RxCompletions
	TxRetryErrors
	TxRNRErrors
	TxFlushErrors
	TxOtherErrors
	RxErrors
	StaleCompletions
	AsyncEvents
	LastReceiveEvents
	DeviceFailures
	QPsCreated
	QPsReady
	QPsActive
	QPsDraining
	DrainTimeouts
	InflightWork
	TxChunksInUse
	RxBuffers
	RxBuffersLent
	Doorbells
	WorkRequests
	SignalledWork
	InlineSends
	FailedPosts
	TxChunks
	RxChunks
	TxBytes
	RxBytes
	CopiedBytes
	PulledBytes
	RxFins
	CreditStalls
	TxMemoryStalls
	TxPartialWrites
	StalledWriters
	ReceiveRoomBytes
	StreamsVerbs
	StreamsSHM
	StreamsTCP
	Fallbacks
	HandshakeErrors
	BudgetBytes
	BudgetUsedBytes
	PinnedBytes
	PoolBuffers
	PoolBytes
	PoolWaits
	numStreamMetrics
)

const (
	helpPolled      = "Completions, by who polled them."
	helpCompletions = "Completions, by queue."
	helpErrors      = "Failed completions, by cause."
	helpQPs         = "Queue pairs, by state."
	helpChunks      = "Stream messages, by direction."
	helpBytes       = "Bytes written to and read from shm and verbs streams."
	helpStreams     = "Open streams, by transport."
)

var streamTable = [numStreamMetrics]info{
	Polling:            {name: "polling", help: "Shards that a goroutine is polling, as opposed to sleeping on.", gauge: true},
	Sleeps:             {name: "sleeps_total", help: "Times a shard was armed so that its dispatcher could sleep."},
	Wakeups:            {name: "wakeups_total", help: "Times a dispatcher goroutine woke."},
	PolledByWaiter:     {name: "polled_completions_total", help: helpPolled, label: "poller", value: "waiter"},
	PolledByDispatcher: {name: "polled_completions_total", help: helpPolled, label: "poller", value: "dispatcher"},
	TxCompletions:      {name: "completions_total", help: helpCompletions, label: "queue", value: "tx"},
	RxCompletions:      {name: "completions_total", help: helpCompletions, label: "queue", value: "rx"},
	TxRetryErrors:      {name: "completion_errors_total", help: helpErrors, label: "cause", value: "tx_retry_exceeded"},
	TxRNRErrors:        {name: "completion_errors_total", help: helpErrors, label: "cause", value: "tx_rnr_exceeded"},
	TxFlushErrors:      {name: "completion_errors_total", help: helpErrors, label: "cause", value: "tx_flushed"},
	TxOtherErrors:      {name: "completion_errors_total", help: helpErrors, label: "cause", value: "tx_other"},
	RxErrors:           {name: "completion_errors_total", help: helpErrors, label: "cause", value: "rx"},
	StaleCompletions:   {name: "stale_completions_total", help: "Completions for a queue pair that was already gone."},
	AsyncEvents:        {name: "async_events_total", help: "Asynchronous device events."},
	LastReceiveEvents:  {name: "async_last_wqe_events_total", help: "Device events that said a queue pair takes no more receive buffers."},
	DeviceFailures:     {name: "device_failures_total", help: "Devices that were removed or failed."},
	QPsCreated:         {name: "queue_pairs_created_total", help: "Queue pairs made."},
	QPsReady:           {name: "queue_pairs", help: helpQPs, label: "state", value: "ready", gauge: true},
	QPsActive:          {name: "queue_pairs", help: helpQPs, label: "state", value: "active", gauge: true},
	QPsDraining:        {name: "queue_pairs", help: helpQPs, label: "state", value: "draining", gauge: true},
	DrainTimeouts:      {name: "drain_timeouts_total", help: "Dead queue pairs that were destroyed before they had drained."},
	InflightWork:       {name: "inflight_work_requests", help: "Work requests posted and not yet known to be complete.", gauge: true},
	TxChunksInUse:      {name: "tx_chunks_in_use", help: "Send buffers that queue pairs hold.", gauge: true},
	RxBuffers:          {name: "rx_buffers", help: "Receive buffers allocated; on shm, rings.", gauge: true},
	RxBuffersLent:      {name: "rx_buffers_in_use", help: "Receive buffers that hold unreleased data.", gauge: true},
	Doorbells:          {name: "doorbells_total", help: "Posts to a send queue."},
	WorkRequests:       {name: "work_requests_total", help: "Work requests posted."},
	SignalledWork:      {name: "signalled_work_requests_total", help: "Work requests that asked for a completion."},
	InlineSends:        {name: "inline_sends_total", help: "Sends whose bytes went with the work request."},
	FailedPosts:        {name: "failed_posts_total", help: "Posts that the device refused."},
	TxChunks:           {name: "chunks_total", help: helpChunks, label: "direction", value: "tx"},
	RxChunks:           {name: "chunks_total", help: helpChunks, label: "direction", value: "rx"},
	TxBytes:            {name: "stream_bytes_total", help: helpBytes, label: "direction", value: "tx"},
	RxBytes:            {name: "stream_bytes_total", help: helpBytes, label: "direction", value: "rx"},
	CopiedBytes:        {name: "copied_bytes_total", help: "Payload bytes that shm and verbs streams copied, in either direction."},
	PulledBytes:        {name: "pulled_bytes_total", help: "Bytes of pool buffers pulled from peers."},
	RxFins:             {name: "fins_received_total", help: "Streams that the peer ended cleanly."},
	CreditStalls:       {name: "credit_stalls_total", help: "Times a writer waited for its peer to grant room."},
	TxMemoryStalls:     {name: "tx_memory_stalls_total", help: "Times a writer waited for a send buffer or a send-queue slot."},
	TxPartialWrites:    {name: "tx_partial_writes_total", help: "Writes that could hand over only part of their bytes at once."},
	StalledWriters:     {name: "stalled_writers", help: "Streams whose writer is waiting.", gauge: true},
	ReceiveRoomBytes:   {name: "receive_room_bytes", help: "Receive room that streams hold.", gauge: true},
	StreamsVerbs:       {name: "connections", help: helpStreams, label: "transport", value: "verbs", gauge: true},
	StreamsSHM:         {name: "connections", help: helpStreams, label: "transport", value: "shm", gauge: true},
	StreamsTCP:         {name: "connections", help: helpStreams, label: "transport", value: "tcp", gauge: true},
	Fallbacks:          {name: "transport_fallbacks_total", help: "Streams that took TCP although both ends allowed something faster."},
	HandshakeErrors:    {name: "handshake_errors_total", help: "Stream handshakes that failed."},
	BudgetBytes:        {name: "memory_budget_bytes", help: "The memory budget.", gauge: true},
	BudgetUsedBytes:    {name: "memory_used_bytes", help: "Bytes of the memory budget in use.", gauge: true},
	PinnedBytes:        {name: "pinned_bytes", help: "Bytes registered with RDMA devices.", gauge: true},
	PoolBuffers:        {name: "pool_buffers", help: "Pool buffers that the application or a transfer holds.", gauge: true},
	PoolBytes:          {name: "pool_bytes", help: "Bytes of pool buffers that the application or a transfer holds.", gauge: true},
	PoolWaits:          {name: "pool_waits_total", help: "Allocations that waited for the budget."},
}

func (m Metric) info() *info {
	if m < numStreamMetrics {
		return &streamTable[m]
	}
	return &messengerTable[m]
}
