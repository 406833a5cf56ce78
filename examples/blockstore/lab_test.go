//go:build lab

package main

import "testing"

func TestLabNoAcknowledgedWriteIsLostOnVerbs(t *testing.T) {
	killEachNode(t, "verbs", "--host", "192.0.2.1", "--insecure", "--writes", "30")
}
