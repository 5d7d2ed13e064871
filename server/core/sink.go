package core

import (
	"slices"
	"sync"
	"unicode/utf8"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
)

// output is an answer up to some moment. Its slices only grow, so a
// copy can be read without a lock while the engine appends to the original.
type output struct {
	text   []byte // may end with bytes that are held back
	tokens []Token
	scores []Token // of the prompt's tokens but the first
	safe   int     // the leading bytes of text that may be shown
	cached int     // the prompt's tokens that came from the prefix cache
	done   bool
	finish step.Finish
	stop   Stop
	err    error
}

// sink is the engine's end of an answer.
type sink struct {
	request  *Request
	style    answer.Style // a chat's
	controls []step.Token // its style's, which the text has as a byte each
	ends     []step.Token // count as EOS, though the engine may not know them

	// Only the engine's loop touches these.
	decoder *tokenizer.Decoder // nil without a tokenizer
	guide   *guide             // nil if sampling never changes
	single  *singleCall        // may be nil
	stops   stops
	watch   stopwatch
	draft   output
	tops    []step.Choice // backs each Token.Top
	chars   int           // in the echo and draft.text

	mu        sync.Mutex // held only to copy published
	published output
	wake      chan struct{} // holds a value once the published output of any of a stream's sinks has changed
}

func (s *sink) score(sample *step.Sample) { s.draft.scores = append(s.draft.scores, s.token(sample)) }

func (s *sink) token(sample *step.Sample) Token {
	token := Token{Choice: finite(sample.Choice), Offset: s.chars}
	if s.request.Logprobs {
		from := len(s.tops)
		for _, top := range sample.Top[:sample.TopCount] {
			s.tops = append(s.tops, finite(top))
		}
		token.Top = s.tops[from:len(s.tops):len(s.tops)]
	}
	return token
}

// finite writes a probability of zero as OpenAI does, since JSON has no infinity.
func finite(c step.Choice) step.Choice {
	c.Logprob = max(c.Logprob, -9999)
	return c
}

// Emit implements step.Sink.
func (s *sink) Emit(sample *step.Sample, eos bool) (stop bool) {
	r, out := s.request, &s.draft
	s.watch.token(sample)
	if len(out.tokens) == 0 {
		out.cached = int(sample.Cached)
	}
	if r.NoTokens {
		return true
	}
	token := s.token(sample)
	eos = eos || slices.Contains(s.ends, sample.Token)
	if !eos && slices.Contains(r.StopTokens, sample.Token) {
		out.stop.Token = new(sample.Token)
	}
	ends := eos || out.stop.Token != nil
	// The text of a token that ends constrained output would break the constraint.
	if s.decoder != nil && (!ends || !eos && r.KeepStop && !r.constrained()) {
		s.scan(s.decode(out.text, sample.Token))
	}
	token.safe, token.more = out.safe, sample.More
	out.tokens = append(out.tokens, token)
	stop = ends || out.stop.Text != "" || s.single.exceeded(out.text[:out.safe]) || s.guide != nil && s.guide.advance(sample.Token)

	// The last token waits for Finish and leaves with the reason. A part of
	// its own for the reason would look like one more token to load generators.
	if !stop && !sample.More && len(out.tokens) != s.watch.MaxTokens {
		s.publish()
	}
	return stop
}

func (s *sink) decode(text []byte, token step.Token) []byte {
	if i := slices.Index(s.controls, token); i >= 0 {
		return append(s.decoder.Flush(text), answer.FirstControl+byte(i))
	}
	return s.decoder.Append(text, token)
}

// Finish implements step.Sink.
func (s *sink) Finish(reason step.Finish, err error) {
	out := &s.draft
	if reason == step.FinishStop || reason == step.FinishLength {
		if s.decoder != nil && out.stop.Text == "" && !s.request.NoTokens {
			s.scan(s.decoder.Flush(out.text))
		}
		switch stopped := out.stop.Text != ""; {
		case s.request.NoTokens, stopped && s.request.constrained(): // it was cut short, and need not be valid
			reason = step.FinishLength
		case stopped:
			reason = step.FinishStop
		default:
			out.safe = len(out.text)
		}
	}
	if reason == step.FinishCancelled {
		err = step.Refuse(step.RefusedUnavailable, "the engine cancelled the request")
	}
	s.guide = nil // the sink lasts as long as its request's slowest answer
	s.watch.stop(reason)
	out.done, out.finish, out.err = true, reason, err
	s.publish()
}

// scan replaces the draft's text with a longer one.
func (s *sink) scan(text []byte) {
	out := &s.draft
	from := len(out.text)
	s.chars += utf8.RuneCount(text[from:])
	out.text, out.safe = text, len(text)
	if s.watch.GeneratedTokens <= s.request.MinTokens {
		return
	}
	out.safe, out.stop.Text = s.stops.scan(text, from)
	if s.request.KeepStop {
		out.safe += len(out.stop.Text)
	}
}

func (s *sink) publish() {
	s.mu.Lock()
	s.published = s.draft
	s.mu.Unlock()
	select {
	case s.wake <- struct{}{}:
	default:
	}
}

func (s *sink) snapshot() output {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.published
}
