// Package doctor finds out whether this host can use RDMA, and if not, what would fix that.
package doctor

import (
	"context"
	"fmt"
	"strings"

	"github.com/rdmamsgr/rdmamsgr/config"
)

// Status is how much a finding matters.
type Status string

// The statuses.
const (
	OK   Status = "ok"
	Warn Status = "warn" // RDMA can work in spite of it
	Fail Status = "fail"
)

// Finding is the result of one check.
type Finding struct {
	Check  string   `json:"check"`
	Status Status   `json:"status"`
	Detail string   `json:"detail"`
	Fix    []string `json:"fix,omitempty"`
}

// Report is all that was found.
type Report struct {
	// Usable means that bytes crossed a queue pair: to the peer if one was named, else on this host.
	Usable   bool      `json:"usable"`
	Findings []Finding `json:"findings"`
}

func (r *Report) add(check string, status Status, detail string, fix ...string) {
	r.Findings = append(r.Findings, Finding{check, status, detail, fix})
}

// addError relies on the library's errors having the form "cause; fix". The fixes given here are
// fuller, so they replace that one.
func (r *Report) addError(check string, status Status, err error, fix ...string) {
	cause, own, found := strings.Cut(strings.TrimPrefix(err.Error(), "RDMA is unavailable: "), "; ")
	if found && len(fix) == 0 {
		fix = []string{own}
	}
	r.add(check, status, cause, fix...)
}

// Examine checks this host, and the path to peer unless that is empty.
func Examine(ctx context.Context, cfg config.Config, peer string) *Report {
	r := &Report{}
	h := r.checkHost(cfg)
	r.checkMemlock(cfg)
	switch {
	case !h.active:
	case peer != "":
		r.Usable = r.checkPeer(ctx, cfg, h, peer)
	default:
		if info, err := selfTest(ctx, cfg, config.Verbs); err != nil {
			r.addError("self-test", Fail, err, dialFix(err)...)
		} else {
			r.add("self-test", OK, fmt.Sprintf("bytes crossed two queue pairs of %s", info.Device))
			r.Usable = true
		}
	}
	if _, err := selfTest(ctx, cfg, config.SHM); err != nil {
		r.addError("shm", Warn, err, "allow memfd_create, eventfd and Unix sockets in this sandbox; until then, processes of this host use RDMA or TCP")
	} else {
		r.add("shm", OK, "processes of one user on this host can use shared memory")
	}
	return r
}
