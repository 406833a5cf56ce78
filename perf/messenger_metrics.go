package perf

// The metrics of the messenger. The table says what each means.
const (
	MessagesSent Metric = numStreamMetrics + iota
	MessagesReceived
	numMetrics
)

var messengerTable = [numMetrics]info{
	MessagesSent:     {name: "msgr_sent_messages_total", help: "Messages queued for sending."},
	MessagesReceived: {name: "msgr_received_messages_total", help: "Messages received."},
}
