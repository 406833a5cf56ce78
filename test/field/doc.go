// Package field tests the ways in which RDMA transports are known to have failed in production.
//
// Most run on shared memory under verbstest, and need nothing but Go. Those named TestLab need the
// build tag lab and the guest that test/lab/run boots.
package field
