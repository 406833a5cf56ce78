package socket

// Unsent is what is left of a write.
type Unsent struct {
	Left  int
	first []byte
	parts [][]byte
}

// Whole is all of p.
func Whole(p []byte) Unsent { return Unsent{Left: len(p), first: p} }

// Gather is all of parts, in order.
func Gather(parts [][]byte) Unsent {
	u := Unsent{parts: parts}
	for _, part := range parts {
		u.Left += len(part)
	}
	return u
}

// Next removes and returns the next contiguous piece, of 1 to n bytes.
func (u *Unsent) Next(n int) []byte {
	for len(u.first) == 0 {
		u.first, u.parts = u.parts[0], u.parts[1:]
	}
	piece := u.first[:min(n, len(u.first))]
	u.first = u.first[len(piece):]
	u.Left -= len(piece)
	return piece
}

// Take removes the next n bytes, and appends their pieces to pieces.
func (u *Unsent) Take(pieces [][]byte, n int) [][]byte {
	for n > 0 {
		piece := u.Next(n)
		pieces = append(pieces, piece)
		n -= len(piece)
	}
	return pieces
}

// Fill moves the next bytes to into, all of it.
func (u *Unsent) Fill(into []byte) {
	for len(into) > 0 {
		into = into[copy(into, u.Next(len(into))):]
	}
}
