package cephrdma

import (
	"bytes"
	"strings"
	"testing"
)

const sample = "0000:00000011:00abcdef:00000012:00000000000000000000ffffc0000201\x00"

func TestARecordIsParsed(t *testing.T) {
	r, err := readRecord(strings.NewReader(sample))
	if err != nil || r.QPN != 0x11 || r.PSN != 0xabcdef || r.peerQPN != 0x12 || r.GID[12] != 192 || r.MTU != 1024 {
		t.Errorf("got %+v: %v", r, err)
	}
	for _, bad := range []string{sample[:64], sample[:64] + "0", strings.Replace(sample, ":00abcdef", ":01abcdef", 1), "0:000" + sample[5:]} {
		if _, err := readRecord(strings.NewReader(bad)); err == nil {
			t.Errorf("%q was accepted", bad)
		}
	}
}

func FuzzRecord(f *testing.F) {
	f.Add([]byte(sample))
	f.Fuzz(func(t *testing.T, input []byte) {
		r, err := readRecord(bytes.NewReader(input))
		if err != nil {
			return
		}
		var again bytes.Buffer
		if err := r.write(&again); err != nil || !bytes.EqualFold(again.Bytes(), input[:recordSize]) {
			t.Errorf("%q came back as %q: %v", input, &again, err)
		}
	})
}
