package main

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"
)

// The test binary stands in for the command, so that the lab needs no compiler.
func TestMain(m *testing.M) {
	if os.Getenv("BLOCKSTORE_AS_COMMAND") != "" {
		main()
		return
	}
	m.Run()
}

func killEachNode(t *testing.T, transport string, args ...string) {
	dir := t.TempDir()
	probe, err := os.OpenFile(filepath.Join(dir, "probe"), os.O_CREATE|syscall.O_DIRECT, 0o600)
	if errors.Is(err, syscall.EINVAL) {
		t.Skip("TMPDIR is on a file system without O_DIRECT")
	}
	_ = probe.Close()
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], append(args, "--transport", transport, "--dir", dir)...)
	cmd.Env = append(os.Environ(), "BLOCKSTORE_AS_COMMAND=1")
	out, err := cmd.CombinedOutput()
	t.Logf("%s", out)
	verified := regexp.MustCompile(`all 3 nodes hold all \d{3,} acknowledged blocks .* over ` + transport)
	if err != nil || bytes.Count(out, []byte("killing")) != 3 || !verified.Match(out) || bytes.Contains(out, []byte("DATA RACE")) {
		t.Fatalf("want three kills and every block verified; got %v", err)
	}
}

func TestNoAcknowledgedWriteIsLostOnSHM(t *testing.T) { killEachNode(t, "shm", "--writes", "100") }
