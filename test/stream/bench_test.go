package stream

import (
	"fmt"
	"io"
	"testing"

	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

// These run both ends in one process. They are for profiles; bench/ has the figures.

func eachSize(b *testing.B, run func(b *testing.B, e *rig.Ends, size int), sizes ...int) {
	for _, n := range rig.Nets() {
		for _, size := range sizes {
			if n.Options == nil {
				b.Run(fmt.Sprintf("%s/%d", n.Name, size), func(b *testing.B) {
					b.SetBytes(int64(size))
					run(b, n.Start(b), size)
				})
			}
		}
	}
}

func BenchmarkRoundTrip(b *testing.B) {
	eachSize(b, func(b *testing.B, e *rig.Ends, size int) {
		client, server := e.Connect(b)
		go echo(server)
		for data := make([]byte, size); b.Loop(); {
			_, err := client.Write(data)
			if err == nil {
				_, err = io.ReadFull(client, data)
			}
			if err != nil {
				b.Fatal(err)
			}
		}
	}, 64, 4096)
}

func BenchmarkWrite(b *testing.B) {
	eachSize(b, func(b *testing.B, e *rig.Ends, size int) {
		client, server := e.Connect(b)
		go func() { _, _ = io.CopyBuffer(struct{ io.Writer }{io.Discard}, server, make([]byte, 256<<10)) }()
		for data := rig.Bytes(1, size); b.Loop(); {
			if _, err := client.Write(data); err != nil {
				b.Fatal(err)
			}
		}
	}, 64, 4096, 4<<20)
}

// BenchmarkHop is the software's own cost of one Write and one Read: no core waits for another.
func BenchmarkHop(b *testing.B) {
	eachSize(b, func(b *testing.B, e *rig.Ends, size int) {
		from, to := e.Connect(b)
		for data := make([]byte, size); b.Loop(); from, to = to, from {
			_, err := from.Write(data)
			if err == nil {
				_, err = io.ReadFull(to, data)
			}
			if err != nil {
				b.Fatal(err)
			}
		}
	}, 64)
}
