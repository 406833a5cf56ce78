// Package ceph tests the messenger against Ceph's own programs. It needs the build tag ceph, and
// Debian's ceph-mon and ceph-common.
package ceph
