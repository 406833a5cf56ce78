package main

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
)

// A ledger holds a receiver to the delivery contract. It keeps the last message of each flow in a
// file that outlives SIGKILL, so that a replay to a restarted node shows as a repeat.
type ledger struct {
	life life
	file *os.File

	mu        sync.Mutex
	last      [][numFlows]mark // by sender
	inherited [][numFlows]bool // last is still that of an earlier life
	reborn    bool
	count     int64
}

func openLedger(path string, nodes int, own life) (*ledger, error) {
	_, err := os.Stat(path)
	l := &ledger{life: own, reborn: err == nil, last: make([][numFlows]mark, nodes), inherited: make([][numFlows]bool, nodes)}
	if l.file, err = os.OpenFile(path, os.O_RDWR|os.O_CREATE, 0o600); err != nil {
		return nil, err
	}
	saved := make([]byte, binary.Size(l.last))
	if _, err := l.file.ReadAt(saved, 0); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	for from := range l.inherited {
		for f := range numFlows {
			l.inherited[from][f] = true
		}
	}
	_, err = binary.Decode(saved, binary.LittleEndian, l.last)
	return l, err
}

// record returns an error if h is not the message that has to come next.
func (l *ledger) record(h header) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.count++
	last := &l.last[h.From][h.Flow]
	if h.Flow.ordered() {
		if h.Life < last.Life {
			return nil // a killed sender's handlers may finish after those of its successor began
		}
		next := uint64(1)
		if h.Life == last.Life {
			next = last.Seq + 1
		}
		// Only what went to an earlier life of this node may be missing, and nothing that was sent
		// once the sender knew of this one.
		excused := l.reborn && l.inherited[h.From][h.Flow] && h.Life < l.life && (h.To != l.life || h.Seq <= h.Since)
		if h.Seq < next {
			return fmt.Errorf("repeated or reordered: got %+v after %d", h, last.Seq)
		} else if h.Seq > next && !excused {
			return fmt.Errorf("lost: got %+v, want %d", h, next)
		}
	}
	*last, l.inherited[h.From][h.Flow] = h.mark, false
	entry, _ := binary.Append(nil, binary.LittleEndian, h.mark) // it has a fixed size
	_, err := l.file.WriteAt(entry, int64((int(h.From)*int(numFlows)+int(h.Flow))*len(entry)))
	return err
}

func (l *ledger) snapshot() (last [][numFlows]mark, count int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.last), l.count
}
