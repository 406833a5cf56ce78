//go:build lab

package main

import (
	"testing"
	"time"
)

// The net failover runs on Soft-RoCE, and moves to TCP and back at each fault of the network.
func TestSoakInLab(t *testing.T) { shortSoak(t, "failover", 6*time.Second, 2*time.Second) }
