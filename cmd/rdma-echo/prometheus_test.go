//go:build tools

package main

import (
	"fmt"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rdmamsgr/rdmamsgr/test/rig"
)

func TestPromtoolAcceptsLiveMetrics(t *testing.T) {
	s := serve(t, "serve")
	command(t, "bench %s --json --duration 50ms --api call", s.addr).result()
	check := exec.Command("promtool", "check", "metrics")
	check.Stdin = strings.NewReader(get(t, s.web+"/metrics"))
	if out, err := check.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

func TestRealPrometheusScrapesAServer(t *testing.T) {
	s := serve(t, "serve")
	r := command(t, "bench %s --json --duration 50ms --api call", s.addr).result()
	dir := t.TempDir()
	alerts, _ := filepath.Abs("../../deploy/alerts.yml")
	settings := fmt.Sprintf("{global: {scrape_interval: 500ms}, rule_files: [%q], scrape_configs: [{job_name: echo, static_configs: [{targets: [%q]}]}]}",
		alerts, strings.TrimPrefix(s.web, "http://"))
	if err := os.WriteFile(dir+"/prometheus.yml", []byte(settings), 0o600); err != nil {
		t.Fatal(err)
	}
	addr := rig.FreePort(t).String()
	prometheus := exec.CommandContext(t.Context(), "prometheus", "--log.level=error", "--config.file="+dir+"/prometheus.yml",
		"--storage.tsdb.path="+dir, "--web.listen-address="+addr)
	prometheus.Stderr = os.Stderr
	if err := prometheus.Start(); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = prometheus.Wait() })

	base := "http://" + addr
	eventually(t, "Prometheus is ready", func() bool {
		response, err := http.Get(base + "/-/ready")
		return err == nil && response.Body.Close() == nil && response.StatusCode == http.StatusOK
	})
	query := url.QueryEscape(fmt.Sprint("rdmamsgr_msgr_received_messages_total >= ", r.Ops))
	eventually(t, "Prometheus has counted the calls", func() bool {
		return strings.Contains(get(t, base+"/api/v1/query?query="+query), `"job":"echo"`)
	})
}
