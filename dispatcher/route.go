package dispatcher

import (
	"errors"

	"github.com/rdmamsgr/rdmamsgr/perf"
	"github.com/rdmamsgr/rdmamsgr/qp"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// route hands each run of one QP's completions over in one call.
func (s *Shard) route(batch []verbs.Completion) {
	for len(batch) > 0 {
		first, n := &batch[0], 1
		for first.Status == verbs.StatusOK && n < len(batch) &&
			batch[n].QP == first.QP && batch[n].Receive == first.Receive && batch[n].Status == verbs.StatusOK {
			n++
		}
		run := batch[:n]
		batch = batch[n:]

		if first.Receive {
			s.counts.rx += int64(n)
		} else {
			s.counts.tx += int64(n)
		}
		l := s.lastRoute
		if l == nil || l.Number() != first.QP {
			l = s.routes[first.QP]
			s.lastRoute = l
		}
		switch {
		case l == nil:
			s.dispatcher.cfg.Metrics.Add(perf.StaleCompletions, int64(n))
			s.discard(run)
		case !first.Receive:
			s.routeSends(l, run)
		case first.Status == verbs.StatusOK:
			l.handler.Received(run)
		default:
			s.dispatcher.cfg.Metrics.Add(perf.RxErrors, 1)
			s.discard(run)
			l.Retire(&qp.StatusError{QP: first.QP, Status: first.Status})
		}
	}
}

// discard refills for receives that nobody takes.
func (s *Shard) discard(run []verbs.Completion) {
	for i := range run {
		if run[i].Loan != 0 {
			s.Release([]verbs.Loan{run[i].Loan})
		}
	}
}

func (s *Shard) routeSends(l *Link, run []verbs.Completion) {
	l.Lock()
	defer l.Unlock()
	for i := range run {
		switch err := l.Complete(&run[i]); {
		case err == nil:
		case errors.Is(err, qp.ErrStale):
			s.dispatcher.cfg.Metrics.Add(perf.StaleCompletions, 1)
		default:
			s.dispatcher.cfg.Metrics.Add(sendErrorMetric(run[i].Status), 1)
			l.Retire(err)
		}
	}
	l.handler.Sent()
}

func sendErrorMetric(status verbs.Status) perf.Metric {
	switch status { //nolint:exhaustive // the rest share a counter
	case verbs.StatusRetryExceeded:
		return perf.TxRetryErrors
	case verbs.StatusRNRExceeded:
		return perf.TxRNRErrors
	case verbs.StatusFlushed:
		return perf.TxFlushErrors
	default:
		return perf.TxOtherErrors
	}
}
