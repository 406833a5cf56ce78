package perf

import (
	"strings"
	"testing"
	"testing/fstest"

	"github.com/prometheus/client_golang/prometheus/testutil"
)

func TestDeviceCountersComeFromSysfs(t *testing.T) {
	sysfs := fstest.MapFS{}
	for name, text := range map[string]string{
		"mlx5_0/ports/1/state":                   "4: ACTIVE\n",
		"mlx5_0/ports/1/counters/link_downed":    "2\n",
		"mlx5_0/ports/1/hw_counters/link_downed": "9\n",
		"mlx5_0/ports/1/counters/symbol_error":   "N/A (no PMA)\n",
		"mlx5_0/ports/1/hw_counters/np_cnp_sent": "7\n",
		"mlx5_0/ports/1/hw_counters/lifespan":    "12\n",
		"rxe0/ports/1/state":                     "1: DOWN\n",
	} {
		sysfs[name] = &fstest.MapFile{Data: []byte(text)}
	}
	err := testutil.CollectAndCompare(devices{sysfs}, strings.NewReader(`
# HELP rdmamsgr_device_congestion_total `+deviceFamilies[1].help+`
# TYPE rdmamsgr_device_congestion_total counter
rdmamsgr_device_congestion_total{counter="np_cnp_sent",device="mlx5_0",port="1"} 7
# HELP rdmamsgr_device_errors_total `+deviceFamilies[0].help+`
# TYPE rdmamsgr_device_errors_total counter
rdmamsgr_device_errors_total{counter="link_downed",device="mlx5_0",port="1"} 2
# HELP rdmamsgr_device_port_up `+portUpHelp+`
# TYPE rdmamsgr_device_port_up gauge
rdmamsgr_device_port_up{device="mlx5_0",port="1"} 1
rdmamsgr_device_port_up{device="rxe0",port="1"} 0
`))
	if err != nil {
		t.Error(err)
	}
}
