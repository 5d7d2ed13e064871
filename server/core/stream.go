package core

import (
	"context"
	"errors"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// ErrAlarm ends a call of NextBefore, but not the stream.
var ErrAlarm = errors.New("no token came before the alarm")

// Stream is the reader's end of an accepted request, for one goroutine. Each answer
// ends with a part that is Done. An error ends them all: it is the engine's, or the
// cause of the reader's context.
//
// The answers' first parts come in order of index. OpenAI's SDK needs that, and so do
// the answers that share the scores of an earlier one's prompt.
type Stream struct {
	// OnEnd, if not nil, gets each answer whole, once its last part has been read. Set it before the first is.
	OnEnd func(Part)
	// BySteps makes a part of all the tokens that one step gave, which are several if it accepted a draft.
	BySteps bool

	readers []*reader
	wake    chan struct{}
	begun   int // answers of which a part has been read
	open    int // answers that have not been read to their end
	turn    int // the reader that Next tries first
}

// Done reports whether every answer has been read to its end.
func (s *Stream) Done() bool { return s.open == 0 }

// Usage counts the prompts, and what has been read. Cached is known for a prompt once a part of its first answer has been.
func (s *Stream) Usage() (u Usage) {
	for _, r := range s.readers {
		u.Generated += r.tokens
		u.Reasoning += r.reasoning
		if r.leads {
			u.Prompt += len(r.prompt)
			u.Cached += r.cached
		}
	}
	return u
}

// Prompts returns the tokens of each prompt, which are read-only.
func (s *Stream) Prompts() (prompts [][]step.Token) {
	for _, r := range s.readers {
		if r.leads {
			prompts = append(prompts, r.prompt)
		}
	}
	return prompts
}

// Next waits for one token of any answer, or one step's, and returns it with the text that it
// releases. Only an answer's last part can have no token.
func (s *Stream) Next(ctx context.Context) (Part, error) { return s.next(ctx, false, nil) }

// NextBefore is Next, but returns ErrAlarm if it is still waiting when alarm rings.
func (s *Stream) NextBefore(ctx context.Context, alarm <-chan time.Time) (Part, error) {
	return s.next(ctx, false, alarm)
}

// Collect waits for every answer to end, and returns them in order. Nothing may have been read yet.
func (s *Stream) Collect(ctx context.Context) ([]Part, error) {
	parts := make([]Part, len(s.readers))
	for !s.Done() {
		part, err := s.next(ctx, true, nil)
		if err != nil {
			return nil, err
		}
		parts[part.Index] = part
	}
	return parts, nil
}

func (s *Stream) next(ctx context.Context, whole bool, alarm <-chan time.Time) (Part, error) {
	for {
		for range s.readers {
			i := s.turn
			r := s.readers[i]
			s.turn = (i + 1) % len(s.readers)
			if r.done {
				continue
			}
			// The snapshot comes first, so that a request that ended because ctx
			// did reports the context's cause.
			out := r.sink.snapshot()
			unread := len(out.tokens) - r.tokens
			switch {
			case ctx.Err() != nil:
				return Part{}, context.Cause(ctx)
			case out.err != nil && (whole || unread == 0):
				return Part{}, out.err
			case i > s.begun, !out.done && (whole || unread == 0):
				continue
			case !whole && s.BySteps:
				unread = oneStep(out.tokens[r.tokens:])
			case !whole:
				unread = min(unread, 1)
			}
			part := r.take(&out, r.tokens+unread)
			part.Index, s.begun = i, max(s.begun, i+1)
			if part.Done {
				s.open--
			}
			if part.Done && s.OnEnd != nil {
				s.OnEnd(Part{Index: i, Text: r.sink.style.Spell(out.text[:r.text]), Tokens: out.tokens, Done: true, Finish: part.Finish})
			}
			return part, nil
		}
		select {
		case <-s.wake:
		case <-alarm:
			return Part{}, ErrAlarm
		case <-ctx.Done():
			return Part{}, context.Cause(ctx)
		}
	}
}

// oneStep returns how many leading tokens came from the same step.
func oneStep(tokens []Token) int {
	for i := range tokens {
		if !tokens[i].more {
			return i + 1
		}
	}
	return len(tokens)
}
