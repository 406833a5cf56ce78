package msgr

import "slices"

// deque is a FIFO on a ring whose size is a power of two.
type deque[T any] struct {
	ring        []T
	head, count int
}

func (d *deque[T]) len() int    { return d.count }
func (d *deque[T]) at(i int) *T { return &d.ring[(d.head+i)&(len(d.ring)-1)] }

func (d *deque[T]) push(v T) {
	if d.count == len(d.ring) {
		grown := make([]T, max(2*d.count, 4))
		n := copy(grown, d.ring[d.head:])
		copy(grown[n:], d.ring[:d.head])
		d.ring, d.head = grown, 0
	}
	*d.at(d.count) = v
	d.count++
}

func (d *deque[T]) pop() T {
	var zero T
	v := d.ring[d.head]
	d.ring[d.head] = zero
	d.head = (d.head + 1) & (len(d.ring) - 1)
	d.count--
	return v
}

// shrink lets go of the ring that a burst left behind.
func (d *deque[T]) shrink() {
	if d.count == 0 && len(d.ring) > 16 {
		*d = deque[T]{}
	}
}

// priorityQueue is a FIFO for each priority that has been used, highest first.
type priorityQueue[T any] struct{ levels []level[T] }

type level[T any] struct {
	priority Priority
	deque[T]
}

// level returns the FIFO of a priority, valid until the next call.
func (q *priorityQueue[T]) level(p Priority) *deque[T] {
	i := 0
	for i < len(q.levels) && q.levels[i].priority > p {
		i++
	}
	if i == len(q.levels) || q.levels[i].priority != p {
		q.levels = slices.Insert(q.levels, i, level[T]{priority: p})
	}
	return &q.levels[i].deque
}

// top returns the highest FIFO that is not empty, or nil.
func (q *priorityQueue[T]) top() *deque[T] {
	for i := range q.levels {
		if q.levels[i].count > 0 {
			return &q.levels[i].deque
		}
	}
	return nil
}

// lowest returns the priority of the last to come out, or Highest if there is none.
func (q *priorityQueue[T]) lowest() Priority {
	for _, l := range slices.Backward(q.levels) {
		if l.count > 0 {
			return l.priority
		}
	}
	return Highest
}

func (q *priorityQueue[T]) shrink() {
	for i := range q.levels {
		q.levels[i].shrink()
	}
}
