//go:build ceph && lab

package ceph

import (
	"testing"

	"github.com/rdmamsgr/rdmamsgr/config"
)

func TestLabRealMonitorOverRDMA(t *testing.T) {
	talkToMonitor(t, startMonitor(t, "rdma"), config.Verbs)
}
