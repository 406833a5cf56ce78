package perf

import (
	"io/fs"
	"os"
	"path"
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
)

// deviceFamily is a metric whose values the kernel keeps for each port. Drivers name their counters
// freely, so only those listed here are read, which bounds the labels.
type deviceFamily struct {
	name, help string
	counters   string
}

var deviceFamilies = [...]deviceFamily{
	{"device_errors_total", "Errors and retries that an RDMA port counted, for all its users.", "" +
		// InfiniBand's standard counters
		"link_downed link_error_recovery symbol_error port_rcv_errors port_xmit_discards " +
		"excessive_buffer_overrun_errors local_link_integrity_errors " +
		// mlx5
		"out_of_buffer out_of_sequence duplicate_request packet_seq_err local_ack_timeout_err " +
		"implied_nak_seq_err rnr_nak_retry_err req_remote_access_errors resp_remote_access_errors " +
		// irdma
		"RetransSegs InProtoErrors ip4InDiscards ip6InDiscards " +
		// rxe
		"completer_retry_err out_of_seq_request rcvd_rnr_err rcvd_seq_err retry_exceeded_err " +
		"retry_rnr_exceeded_err send_err send_rnr_err"},
	{"device_congestion_total", "Signs of congestion that an RDMA port counted, for all its users.",
		"port_xmit_wait np_cnp_sent rp_cnp_handled rp_cnp_ignored np_ecn_marked_roce_packets " +
			"cnpSent cnpHandled cnpIgnored RxECNMrkd"},
	{"device_packets_total", "Packets that an RDMA port counted, for all its users.",
		"port_xmit_packets port_rcv_packets sent_pkts rcvd_pkts"},
}

const (
	portUpName = "device_port_up"
	portUpHelp = "Whether an RDMA port is active."
)

func (f *deviceFamily) desc() *prometheus.Desc {
	return prometheus.NewDesc("rdmamsgr_"+f.name, f.help, []string{"device", "port", "counter"}, nil)
}

func portUpDesc() *prometheus.Desc {
	return prometheus.NewDesc("rdmamsgr_"+portUpName, portUpHelp, []string{"device", "port"}, nil)
}

// devices collects the counters of this host's RDMA ports from a tree like /sys/class/infiniband.
type devices struct{ sysfs fs.FS }

func hostDevices() devices { return devices{os.DirFS("/sys/class/infiniband")} }

func (devices) Describe(ch chan<- *prometheus.Desc) {
	ch <- portUpDesc()
	for _, f := range deviceFamilies {
		ch <- f.desc()
	}
}

// Collect leaves out what it cannot read: a device may vanish at any moment.
func (d devices) Collect(ch chan<- prometheus.Metric) {
	ports, _ := fs.Glob(d.sysfs, "*/ports/*")
	for _, dir := range ports {
		state, err := fs.ReadFile(d.sysfs, path.Join(dir, "state"))
		if err != nil {
			continue
		}
		device, port, _ := strings.Cut(strings.ToValidUTF8(dir, "?"), "/ports/")
		up := 0.0
		if strings.HasSuffix(strings.TrimSpace(string(state)), "ACTIVE") {
			up = 1
		}
		ch <- prometheus.MustNewConstMetric(portUpDesc(), prometheus.GaugeValue, up, device, port)
		for _, f := range deviceFamilies {
			desc := f.desc()
			for name := range strings.FieldsSeq(f.counters) {
				if value, ok := d.counter(dir, name); ok {
					ch <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), device, port, name)
				}
			}
		}
	}
}

func (d devices) counter(port, name string) (uint64, bool) {
	for _, group := range []string{"counters", "hw_counters"} {
		text, _ := fs.ReadFile(d.sysfs, path.Join(port, group, name))
		if value, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64); err == nil {
			return value, true
		}
	}
	return 0, false
}
