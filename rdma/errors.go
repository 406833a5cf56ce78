package rdma

import (
	"errors"

	"github.com/rdmamsgr/rdmamsgr/rdma/internal/socket"
	"github.com/rdmamsgr/rdmamsgr/verbs"
)

// Errors for errors.Is. Each comes wrapped in one that names the cause and the fix.
var (
	// ErrUnavailable means that one end lacks the transport that was asked for.
	ErrUnavailable = verbs.ErrUnavailable
	// ErrExhausted means that one end's memory budget has no room.
	ErrExhausted = verbs.ErrExhausted
	// ErrPeerLost means that a connection ended without its peer closing it.
	ErrPeerLost = socket.ErrPeerLost
	// ErrInsecure means that an address is not loopback, and that neither TLS nor Insecure is set.
	ErrInsecure = errors.New("traffic would leave this host unauthenticated and unencrypted")
	// ErrRefused means that the two ends found no transport that works for both.
	ErrRefused = errors.New("no usable transport")
)
