package echo

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/rdmamsgr/rdmamsgr/config"
	"github.com/rdmamsgr/rdmamsgr/msgr"
)

// CatMessages is a CatFunc for the messenger. An empty message marks the end of the input.
func CatMessages(ctx context.Context, cfg config.Config, addr string, in io.Reader, out io.Writer) error {
	ctx, end := context.WithCancelCause(ctx)
	defer end(nil)
	m, err := newClient(cfg, end)
	if err != nil {
		return err
	}
	defer Shutdown(m)
	var due uint64
	m.Handle(typeCopy, func(_ context.Context, r *msgr.Request) error {
		switch {
		case ctx.Err() != nil:
		case r.ID != due:
			end(fmt.Errorf("%w: piece %d came back when %d was due", ErrDifference, r.ID, due))
		case len(r.Data) == 0:
			end(errFinished)
		default:
			if _, err := out.Write(r.Data); err != nil {
				end(err)
			}
		}
		due++
		return nil
	})
	p := m.Peer(addr)
	if err := connect(ctx, p); err != nil {
		return err
	}
	// Another program's messenger would drop one-way messages of our type without a word.
	if _, err := p.Call(ctx, msgr.Message{Type: typeCopy}); err != nil {
		return fmt.Errorf("%w: %s does not echo: %w", ErrConnect, addr, err)
	}
	go func() { // may outlive the call, since a read of a terminal cannot be cancelled
		w := &messageWriter{ctx: ctx, peer: p}
		_, err := pipe(w, in)
		if err == nil {
			_, err = w.Write(nil)
		}
		if err != nil {
			end(err)
		}
	}()
	<-ctx.Done()
	if err := context.Cause(ctx); !errors.Is(err, errFinished) {
		return err
	}
	return nil
}

// messageWriter sends each Write as the next message.
type messageWriter struct {
	ctx  context.Context
	peer *msgr.Peer
	sent uint64
}

func (w *messageWriter) Write(p []byte) (int, error) {
	if err := w.peer.Send(w.ctx, msgr.Message{Type: typeCopy, ID: w.sent, Data: p}); err != nil {
		return 0, err
	}
	w.sent++
	return len(p), nil
}
