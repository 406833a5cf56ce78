//go:build ceph && lab

package main

import "testing"

func TestLabRealCephPingsUsOverRDMA(t *testing.T) {
	s := serve(t, "serve --ceph --insecure --listen 192.0.2.1:0")
	before := s.metric(rxe0Received)
	cephPing(t, s, "--ms-type=async+rdma", "--ms-async-rdma-device-name=rxe1", "--ms-async-rdma-gid-idx=1",
		"--ms-async-rdma-receive-buffers=256", "--ms-async-rdma-receive-queue-len=64", "--ms-async-rdma-send-buffers=64")
	if s.metric(rxe0Received) == before {
		t.Error("no packet reached the RDMA device")
	}
	command(t, "ping %s --ceph rdma --insecure -i 0", s.addr).expect(0, "over verbs", "HEALTH_OK", "5 received")
}
