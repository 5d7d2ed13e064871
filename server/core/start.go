package core

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/server/answer"
	"github.com/nearkv/nearkv/server/grammar"
)

// prepared is a prompt, with what its answers have in common.
type prepared struct {
	tokens   []step.Token
	repeated []step.Token       // tokens, in order and once each, if repeating them is penalised
	biases   []step.Edit        // the request's
	seed     uint64             // of its first answer
	decoder  *tokenizer.Decoder // as the prompt leaves it; nil without a tokenizer
	echo     *echo              // nil unless the request asks for it
	parsing  *answer.Options    // nil unless it is a chat
	grammar  *grammar.Grammar   // nil unless the request is constrained
}

// Start submits a request, which must not change afterwards. It lowers MaxTokens to the server's bound, if
// there is one. Cancelling ctx cancels the request. The caller must do that in the end, even if Start fails.
func (m *Model) Start(ctx context.Context, r *Request) (*Stream, error) {
	started := time.Now()
	if err := m.check(r); err != nil {
		return nil, err
	}
	if m.mostTokens > 0 && (r.MaxTokens == 0 || r.MaxTokens > m.mostTokens) {
		r.MaxTokens = m.mostTokens
	}
	stops, err := newStops(r.Stop)
	if err != nil {
		return nil, err
	}
	stream := &Stream{wake: make(chan struct{}, 1)}
	name := func(i int, err error) error {
		if len(r.Prompts) > 1 {
			return fmt.Errorf("prompt[%d]: %w", i, err)
		}
		return err
	}
	prompts := make([]prepared, len(r.Prompts))
	for i := range prompts {
		prompts[i], err = m.prepare(ctx, r, r.Prompts[i], prompts[0].grammar)
		if err != nil {
			return nil, name(i, err)
		}
	}
	biases := m.biases(r)
	for i := range prompts {
		p, family := &prompts[i], &siblings{choices: r.Choices}
		p.biases, p.seed = biases, m.seed(r)
		for choice := range r.Choices {
			s := &sink{request: r, stops: slices.Clone(stops), wake: stream.wake}
			s.watch = stopwatch{observer: m.observer, siblings: family, started: started}
			if err := m.engine.Submit(ctx, m.connect(ctx, s, p, choice)); err != nil {
				return nil, name(i, err)
			}
			reader := &reader{sink: s, prompt: p.tokens, echo: p.echo, leads: choice == 0}
			if p.parsing != nil {
				reader.parser = m.style.NewParser(*p.parsing)
			}
			stream.readers = append(stream.readers, reader)
		}
	}
	stream.open = len(stream.readers)
	return stream, nil
}

// seed returns that of the first answer to one of a request's prompts.
func (m *Model) seed(r *Request) uint64 {
	if r.Seed != nil {
		return uint64(*r.Seed)
	}
	return m.seeds()
}

// prepare compiles no grammar if it is given an earlier prompt's. Only chats would differ in it, and they come alone.
func (m *Model) prepare(ctx context.Context, r *Request, prompt Prompt, earlier *grammar.Grammar) (p prepared, err error) {
	options := answer.Options{Constrained: r.constrained()}
	options.Tools, err = m.callable(r)
	if err != nil {
		return p, err
	}
	p.tokens, options.Start, err = m.tokenize(ctx, r, prompt)
	if err != nil {
		return p, err
	}
	var style answer.Style
	if prompt.Chat != nil {
		style, p.parsing = m.style, &options
	}
	if r.RepetitionPenalty != 1 {
		p.repeated = slices.Compact(slices.Sorted(slices.Values(p.tokens)))
	}
	if m.tokenizer != nil {
		p.decoder = m.tokenizer.NewDecoder(p.tokens, !r.KeepSpecial)
	}
	if r.Echo {
		p.echo = m.newEcho(prompt, p.tokens)
	}
	options.Prose = !options.Constrained && slices.ContainsFunc(options.Tools, func(t answer.Tool) bool { return !t.Free })
	p.grammar = earlier
	if earlier == nil && (options.Constrained || options.Prose) {
		p.grammar, err = m.compile(ctx, r, style, options)
	}
	return p, err
}

// connect readies a sink for one answer to a prompt, and returns the request that feeds it.
func (m *Model) connect(ctx context.Context, s *sink, p *prepared, choice int) *step.Request {
	r, room := s.request, m.Info.MaxModelLen-len(p.tokens)
	request := &step.Request{
		Prompt: p.tokens, MaxTokens: r.limit(room), IgnoreEOS: r.IgnoreEOS, Sampling: r.sampling(p.seed + uint64(choice)), Sink: s,
		CacheSalt: r.CacheSalt, ToolCalls: m.toolCalls, Priority: r.Priority, Flex: r.Flex, Admitted: s.watch.admit,
	}
	s.watch.PromptTokens, s.watch.MaxTokens = len(p.tokens), request.MaxTokens
	if request.MaxTokens == 0 {
		s.watch.MaxTokens = room
	}
	if !r.IgnoreEOS {
		s.ends = m.ends
	}
	if p.parsing != nil {
		s.style, s.controls = m.style, m.controls
	}
	if p.decoder != nil {
		s.decoder = new(*p.decoder)
		if p.grammar != nil || p.parsing != nil && (m.style.Thinks() || len(p.parsing.Tools) > 0) {
			s.decoder.Keep = m.markers
		}
	}
	if r.ToolChoice.Single && p.grammar == nil && p.parsing != nil && len(p.parsing.Tools) > 0 {
		s.single = &singleCall{parser: m.style.NewParser(*p.parsing)}
	}
	if p.echo != nil {
		s.chars = p.echo.chars
		if r.Logprobs && choice == 0 { // the others share its scores, and so may take the prompt from the prefix cache
			request.Score, request.ScoreTop = s.score, request.Sampling.TopLogprobs
		}
	}
	ends := r.StopTokens
	if !r.IgnoreEOS {
		ends = slices.Concat(ends, m.Info.EOS)
	}
	g := &guide{ends: ends}
	if r.editsVary() {
		g.penalties = &penalties{request: r, biases: p.biases, repeated: p.repeated, ends: ends}
	} else if len(p.biases) > 0 {
		request.Sampling.Edits = p.biases
	}
	if p.grammar != nil {
		g.matcher, g.masks, g.ctx, g.slots = p.grammar.NewMatcher(ends), make(chan mask, 1), ctx, m.maskSlots
		g.findMask()
	}
	if g.penalties != nil || g.matcher != nil {
		s.guide, request.Guide = g, g
	}
	s.watch.submitted = time.Now()
	return request
}
