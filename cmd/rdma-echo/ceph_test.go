//go:build ceph

package main

import (
	"context"
	"os/exec"
	"strings"
	"testing"
)

// cephPing has Ceph's own command ping our server as if that were a monitor.
func cephPing(t *testing.T, s *server, options ...string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	args := append([]string{"ping", "mon.a", "--conf=/dev/null", "--auth-client-required=none", "--mon-host=[v2:" + s.addr + "]"}, options...)
	if out, err := exec.CommandContext(ctx, "ceph", args...).CombinedOutput(); err != nil || !strings.Contains(string(out), `"rdma-echo"`) {
		t.Errorf("ceph ping: %v\n%s", err, out)
	}
}

func TestRealCephPingsUsOverTCP(t *testing.T) {
	s := serve(t, "serve --ceph")
	cephPing(t, s)
	command(t, "ping %s --ceph tcp -i 0", s.addr).expect(0, "HEALTH_OK", "5 received")
	command(t, "ping %s -i 0", s.addr).expect(0, "over shm", "5 received")
}
