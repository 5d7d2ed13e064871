package core

import (
	"sync"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// Observer is told the timing of every accepted answer. Its methods run on the
// engine's loop, and must not block.
type Observer interface {
	FirstToken(sinceStart time.Duration)
	NextToken(sinceLast time.Duration, offloaded bool) // once for each later step, however many tokens it gave
	Finished(Summary)
}

// Summary is what became of one answer.
type Summary struct {
	Finish step.Finish
	Total  time.Duration // from before tokenizing
	// Queued ends when the engine admits it, Prefill at the first token, and Decode at the last.
	// They are set only if there was a token.
	Queued, Prefill, Decode time.Duration

	PromptTokens, CachedTokens, GeneratedTokens int
	MaxTokens                                   int // the most that it could have generated

	Choices int // set in the last answer to a prompt: how many it had
	Longest int // likewise: the most tokens that one of them generated
}

// siblings are the answers to one prompt.
type siblings struct {
	sync.Mutex              // an engine need not end them on one goroutine
	choices, ended, longest int
}

// stopwatch times one answer for an observer, which may be nil.
type stopwatch struct {
	Summary
	observer                                  Observer
	siblings                                  *siblings
	started, submitted, admitted, first, last time.Time
	midStep                                   bool // the next token comes from the same step as the last
}

func (w *stopwatch) admit() { w.admitted = time.Now() }

func (w *stopwatch) token(sample *step.Sample) {
	w.GeneratedTokens++
	if w.observer == nil {
		return
	}
	now := time.Now()
	if w.GeneratedTokens == 1 {
		w.first, w.CachedTokens = now, int(sample.Cached)
		w.observer.FirstToken(now.Sub(w.started))
	} else if !w.midStep {
		w.observer.NextToken(now.Sub(w.last), sample.Offloaded)
	}
	w.last, w.midStep = now, sample.More
}

func (w *stopwatch) stop(reason step.Finish) {
	if w.observer == nil {
		return
	}
	w.Finish, w.Total = reason, time.Since(w.started)
	if w.GeneratedTokens > 0 {
		w.Queued, w.Prefill, w.Decode = w.admitted.Sub(w.submitted), w.first.Sub(w.admitted), w.last.Sub(w.first)
	}
	s := w.siblings
	s.Lock()
	defer s.Unlock()
	s.ended++
	s.longest = max(s.longest, w.GeneratedTokens)
	if s.ended == s.choices {
		w.Choices, w.Longest = s.choices, s.longest
	}
	w.observer.Finished(w.Summary)
}
