//go:build lab

package main

import (
	"testing"
	"time"
)

func TestSoakInLab(t *testing.T) {
	for _, net := range []string{"rxe", "failover"} {
		t.Run(net, func(t *testing.T) { shortSoak(t, net, 6*time.Second, time.Second) })
	}
}
