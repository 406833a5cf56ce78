package rdma

import (
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/pool"
	"github.com/rdmamsgr/rdmamsgr/rdma/internal/stream"
)

// Direct lets several goroutines take turns at reading a connection without waking each other.
// One of them waits in WaitRead. Another, that expects an answer soon, reads it with PollRead.
type Direct stream.Stream

// Direct is nil unless the connection is shm or verbs without TLS.
func (c *Conn) Direct() *Direct { return (*Direct)(c.plain) }

// TryRead reads what has arrived. It returns 0 and nil if that is nothing, or if the next bytes
// are those of a peer's WriteBuffer.
func (d *Direct) TryRead(p []byte) (int, error) { return (*stream.Stream)(d).TryRead(p) }

// PollRead is TryRead, but first polls the device for as long as that tends to pay. What it reads
// does not wake the goroutine in WaitRead.
func (d *Direct) PollRead(p []byte) (int, error) { return (*stream.Stream)(d).PollRead(p) }

// WaitRead returns once Read would not block, and sometimes sooner. Without spin it sleeps at once,
// leaving the polling to others. One goroutine at a time may call it.
func (d *Direct) WaitRead(spin bool) error { return (*stream.Stream)(d).WaitRead(spin) }

// Summer checksums bytes as they are read, in order. It must not wait, or use the connection.
type Summer interface {
	// Copy moves src to dst, which is as long. src may be the peer's memory, so it reads each byte once.
	Copy(dst, src []byte)
	// Add is for bytes that a device has moved.
	Add(p []byte)
}

// Read is Conn.Read through sum.
func (d *Direct) Read(p []byte, sum Summer) (int, error) {
	return (*stream.Stream)(d).ReadSummed(p, sum)
}

// ReadBuffer is Conn.ReadBuffer through sum.
func (d *Direct) ReadBuffer(b *Buffer, sum Summer) error {
	return (*stream.Stream)(d).ReadBuffer(sum, (*pool.Buffer)(b))
}

// TryWriteBuffer is Conn.WriteBuffer if that needs neither a wait nor a copy. Otherwise it writes
// nothing and returns false.
func (d *Direct) TryWriteBuffer(b *Buffer) bool {
	return (*stream.Stream)(d).TryWriteBuffer((*pool.Buffer)(b))
}

// Attend polls the device once, for a goroutine that writes without pause and calls it every few
// microseconds. That spares the process a wake-up for each grant of credit. If the calls stop
// without Leave, the next read on the device may be late by a millisecond or two.
func (d *Direct) Attend() { (*stream.Stream)(d).Shard().Attend() }

// Leave ends a series of Attend.
func (d *Direct) Leave() { (*stream.Stream)(d).Shard().Expect() }
