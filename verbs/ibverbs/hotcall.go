package ibverbs

// hotCall is a call on the data path: a C function of up to three arguments that returns an int.
// Its owner keeps it, so that a call allocates nothing.
type hotCall struct {
	args [3]uintptr
	fn   uintptr
}

func (c *hotCall) do(fn, first, second, third uintptr) int32 {
	c.args[0], c.args[1], c.args[2], c.fn = first, second, third, fn
	return c.enter()
}
