//go:build !amd64 || noverbs

package ibverbs

func (c *hotCall) enter() int32 { return int32(call(c.fn, c.args[:]...)) }
