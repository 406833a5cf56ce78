package ibverbs

import (
	"math"

	"golang.org/x/sys/unix"
)

// Memlock is how many bytes this process may pin, for regions and queues together.
func Memlock() (bytes int, limited bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur > math.MaxInt || mayLockAnything() {
		return math.MaxInt, false
	}
	return int(limit.Cur), true
}

// mayLockAnything reports CAP_IPC_LOCK, which the kernel honours only in the initial user namespace.
func mayLockAnything() bool {
	const initialUserNamespace = 0xEFFFFFFD // PROC_USER_INIT_INO
	var sets [2]unix.CapUserData
	if unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) != nil ||
		sets[0].Effective&(1<<unix.CAP_IPC_LOCK) == 0 {
		return false
	}
	var namespace unix.Stat_t // absent on a kernel without user namespaces
	return unix.Stat("/proc/self/ns/user", &namespace) != nil || namespace.Ino == initialUserNamespace
}
