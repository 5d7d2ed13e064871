package perplexity

import (
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/tokenizer"
)

// Config configures `nearkv bench perplexity`.
type Config struct {
	Text         string
	Sequences    int
	Context      int // tokens in each sequence
	PromptTokens int // its first, which are not scored; 0 is 1
	Needles      int // in each prompt
}

// Result is the perplexity of a text, and what it was measured on.
type Result struct {
	FormatVersion int       `json:"format_version"`
	Model         string    `json:"model"`
	Device        string    `json:"device"`
	DType         string    `json:"dtype"`
	Quantization  string    `json:"quantization,omitempty"`
	KVCacheDType  string    `json:"kv_cache_dtype"`
	SparseTokens  int       `json:"sparse_attention_tokens,omitempty"`
	Scored        int       `json:"scored_tokens"`
	Offloaded     float64   `json:"offload_ratio"` // that was reached
	Perplexity    float64   `json:"perplexity"`
	Sequences     []float64 `json:"sequence_perplexities"`
	NeedlesFound  []bool    `json:"needles_found,omitempty"` // [sequence][needle]
}

// Run scores the start of a text.
func Run(ctx context.Context, cfg Config, engine step.Service) (*Result, error) {
	tok, err := tokenizer.Load(engine.Model().Dir)
	if err != nil {
		return nil, err
	}
	tokens, err := tok.Encode(cfg.Text, true)
	if err != nil {
		return nil, fmt.Errorf("--text-file: %w", err)
	}
	if cfg.Needles < 0 || cfg.Needles > len(owners) {
		return nil, fmt.Errorf("--needles %d is out of range: use 0 to %d", cfg.Needles, len(owners))
	}
	needles, err := newNeedles(cfg.Needles, func(text string) ([]step.Token, error) { return tok.Encode(text, false) })
	if err != nil {
		return nil, err
	}
	return score(ctx, cfg, engine, tokens, needles)
}

// WriteText writes the result for a person.
func (r *Result) WriteText(out io.Writer) error {
	text := fmt.Sprintf("Perplexity %.4f over %d tokens, measured on %s in %s, with %s KV and %.0f%% of attention on workers.\n",
		r.Perplexity, r.Scored, r.Device, results.Weights(r.DType, r.Quantization), r.KVCacheDType, 100*r.Offloaded)
	if r.SparseTokens > 0 {
		text += "Workers used " + step.DescribeSparse(r.SparseTokens) + ".\n"
	}
	if all := len(r.NeedlesFound); all > 0 {
		var missed []int
		for i, found := range r.NeedlesFound {
			if !found {
				missed = append(missed, i)
			}
		}
		text += fmt.Sprintf("Found %d of %d needles. Missed, counting from 0: %v\n", all-len(missed), all, missed)
	}
	_, err := io.WriteString(out, text)
	return err
}

func score(ctx context.Context, cfg Config, engine step.Service, tokens []step.Token, needles []needle) (_ *Result, err error) {
	model, device := engine.Model(), engine.Device()
	switch {
	case cfg.Context < 2 || cfg.Context > model.MaxModelLen:
		return nil, fmt.Errorf("--context %d is out of range: use 2 to %d", cfg.Context, model.MaxModelLen)
	case cfg.PromptTokens < 0 || cfg.PromptTokens >= cfg.Context:
		return nil, fmt.Errorf("--prompt-tokens %d is out of range: use 1 to %d", cfg.PromptTokens, cfg.Context-1)
	case cfg.Sequences < 1:
		return nil, fmt.Errorf("--sequences is %d: it must be at least 1", cfg.Sequences)
	case cfg.Sequences > len(tokens)/cfg.Context:
		return nil, fmt.Errorf("the text has %d tokens, too few for %d sequences of %d: lower --sequences or --context", len(tokens), cfg.Sequences, cfg.Context)
	case int(slices.Max(tokens)) >= model.Vocab:
		return nil, fmt.Errorf("the text has token %d, but the model's vocabulary has ids 0 to %d", slices.Max(tokens), model.Vocab-1)
	}
	prompt := max(1, cfg.PromptTokens)
	sequences, texts := make([][]step.Token, cfg.Sequences), make([]teacher, cfg.Sequences)
	for i := range sequences {
		sequences[i] = tokens[i*cfg.Context:][:cfg.Context]
		if len(needles) > 0 {
			sequences[i], err = hide(sequences[i], prompt, needles)
		}
		if err != nil {
			return nil, err
		}
		// A prompt's last token is decoded too, so that a row that decodes predicts every scored token.
		given := max(1, prompt-1)
		texts[i] = teacher{prompt: sequences[i][:given], left: sequences[i][given:], scored: cfg.Context - prompt}
	}
	if err := teach(ctx, engine, texts); err != nil {
		return nil, err
	}
	var questions []teacher
	for _, sequence := range sequences {
		for _, n := range needles {
			questions = append(questions, teacher{prompt: sequence[:prompt], left: slices.Concat(n.cue, n.answer), scored: len(n.answer)})
		}
	}
	if err := teach(ctx, engine, questions); err != nil { // now that the prompts are cached
		return nil, err
	}

	stats := engine.Stats()
	r := &Result{
		FormatVersion: 1, Model: model.Name, Device: device.Name, DType: device.DType, Quantization: device.Quantization, KVCacheDType: device.KVCacheDType,
		SparseTokens: device.SparseTokens, Scored: cfg.Sequences * (cfg.Context - prompt),
		Offloaded: float64(stats.Workers.AttendedTokens) / float64(max(1, stats.Workers.AttendedTokens+stats.Device.AttendedTokens)),
	}
	var loss float64
	for _, t := range texts {
		loss += t.loss
		r.Sequences = append(r.Sequences, math.Exp(t.loss/float64(t.scored)))
	}
	r.Perplexity = math.Exp(loss / float64(r.Scored))
	for _, t := range questions {
		r.NeedlesFound = append(r.NeedlesFound, !t.missed)
	}
	return r, nil
}

// teach runs the teachers' requests together.
func teach(ctx context.Context, engine step.Service, teachers []teacher) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	var running sync.WaitGroup
	for i := range teachers {
		t := &teachers[i]
		t.allowed, t.fail, t.running = make([]uint32, (engine.Model().Vocab+31)/32), cancel, &running
		t.flip()
		running.Add(1)
		if err := engine.Submit(ctx, &step.Request{
			Prompt: t.prompt, MaxTokens: len(t.left), IgnoreEOS: true, Sampling: step.Sampling{TopP: 1, Logprobs: true, TopLogprobs: 1, Allowed: t.allowed}, Sink: t,
		}); err != nil {
			t.Finish(step.FinishError, err)
			break
		}
	}
	running.Wait()
	return context.Cause(ctx)
}

// teacher makes a request generate a given text, by allowing one token at a time.
type teacher struct {
	prompt, left []step.Token
	scored       int // the text's last tokens
	loss         float64
	missed       bool // a scored token was not the most likely one

	allowed []uint32 // shared with the engine, which reads it only between two calls of Emit
	fail    context.CancelCauseFunc
	running *sync.WaitGroup
}

func (t *teacher) flip() {
	if len(t.left) > 0 {
		t.allowed[t.left[0]/32] ^= 1 << (t.left[0] % 32)
	}
}

func (t *teacher) Emit(sample *step.Sample, _ bool) (stop bool) {
	if sample.Token != t.left[0] {
		t.fail(fmt.Errorf("the engine drew token %d where only %d was allowed", sample.Token, t.left[0]))
		return true
	}
	if len(t.left) <= t.scored {
		t.loss -= float64(sample.Logprob)
		t.missed = t.missed || sample.Top[0].Token != sample.Token
	}
	t.flip()
	t.left = t.left[1:]
	t.flip()
	return false
}

func (t *teacher) Finish(reason step.Finish, err error) {
	if err == nil && len(t.left) > 0 {
		err = fmt.Errorf("a sequence ended %d tokens early: %v", len(t.left), reason)
	}
	if err != nil {
		t.fail(err)
	}
	t.running.Done()
}
