//go:build ceph && lab

package ceph

import (
	"io"
	"testing"
	"time"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

func TestLabRealMonitorOverRDMA(t *testing.T) {
	talkToMonitor(t, startMonitor(t, "rdma"), config.Verbs)
}

func TestLabWhatWasWrittenBeforeCloseReachesAPeerThatReadsLate(t *testing.T) {
	rig.NoLeaks(t)
	e := rig.Nets()[0].Start(t, func(c *config.Config) { c.Ceph = true })
	client, err := e.Client.DialCeph(rig.Context(t), e.Listener.Addr().String(), config.Verbs)
	rig.Must(t, err)
	server, err := e.Listener.AcceptConn()
	rig.Must(t, err)
	data := rig.Bytes(1, 4<<20)
	rig.Must(t, client.SetWriteDeadline(time.Now().Add(500*time.Millisecond)))
	sent, _ := client.Write(data)
	rig.Must(t, client.Close())
	rig.ExpectRead(t, server, data[:sent])
	if _, err := server.Read(data); err != io.EOF {
		t.Errorf("after the data: %v", err)
	}
}
