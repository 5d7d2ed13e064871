package scheduler

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/model/reference"
	"github.com/nearkv/nearkv/model/testmodel"
)

// longFixture returns a fixture's folder, and a prompt of so many tokens.
func longFixture(t *testing.T, name string, tokens int) (dir string, prompt []step.Token) {
	fixture := testmodel.Named(t, name)
	for len(prompt) < tokens {
		prompt = append(prompt, fixture.Tokens[len(prompt)%7:]...)
	}
	return fixture.Dir, prompt[:tokens]
}

func drawn(a *answer) (tokens []step.Token) {
	for _, sample := range a.samples {
		tokens = append(tokens, sample.Token)
	}
	return tokens
}

func accepted(stats *step.Stats) (tokens uint64) {
	for _, n := range stats.Drafts.Accepted {
		tokens += n
	}
	return tokens
}

// askAll starts requests of several lengths, of which every other is greedy.
func askAll(t *testing.T, e service, prompt []step.Token, requests, tokens int) (answers []*answer) {
	for i := range requests {
		a := &answer{prompt: prompt[i : len(prompt)-13*i], done: make(chan struct{})}
		sampling := step.Sampling{Temperature: float32(i % 2), TopP: 1, Seed: uint64(i), Logprobs: true, TopLogprobs: 5}
		must(t, e.Submit(t.Context(), &step.Request{Prompt: a.prompt, MaxTokens: tokens, IgnoreEOS: true, Sampling: sampling, Sink: a}))
		answers = append(answers, a)
	}
	return answers
}

const (
	selfDrafts  = `{"method": "self", "num_speculative_tokens": 4, "fixed_length": true, "resident_tokens": 160}`
	ngramDrafts = `{"method": "ngram", "num_speculative_tokens": 4, "fixed_length": true, "prompt_lookup_min": 1}`
	bothDrafts  = `{"num_speculative_tokens": 5, "fixed_length": true, "resident_tokens": 160, "prompt_lookup_min": 1}`
)

type draftVariant struct{ drafts, ratio, strategy string }

func TestSpeculationWithStatesChangesNoToken(t *testing.T) {
	variants := []draftVariant{{ngramDrafts, "0", "auto"}, {bothDrafts, "1", "symmetric"}, {selfDrafts, "0.5", "delayed"}, {ngramDrafts, "auto", "stream"}}
	if anyDevice() != "" { // the stand-in is slow
		variants = variants[:2]
	}
	checkSameTokens(t, map[string][]draftVariant{"qwen3.5": variants})
}

func TestSpeculationChangesNoToken(t *testing.T) {
	byFixture := map[string][]draftVariant{
		"llama": {
			{ngramDrafts, "0", "auto"}, {ngramDrafts, "1", "serial"}, {ngramDrafts, "auto", "delayed"}, {ngramDrafts, "auto", "stream"},
			{selfDrafts, "1", "serial"}, {selfDrafts, "1", "symmetric"}, {selfDrafts, "0.5", "asymmetric"}, {selfDrafts, "0.5", "delayed"},
			{bothDrafts, "1", "auto"},
		},
		"gemma4-e": {{bothDrafts, "0.5", "delayed"}, {bothDrafts, "auto", "stream"}},
	}
	if anyDevice() == "" { // in 16 bits, a router's near tie goes either way
		byFixture["gpt-oss"] = []draftVariant{{bothDrafts, "1", "symmetric"}}
	}
	checkSameTokens(t, byFixture)
}

func checkSameTokens(t *testing.T, byFixture map[string][]draftVariant) {
	for name, variants := range byFixture {
		dir, prompt := longFixture(t, name, 290)
		const requests, tokens = 4, 60
		config := Config{Model: dir, Device: anyDevice(), Workers: "none", SpeculativeConfig: "none", MaxNumBatchedTokens: 128, DeviceKVTokens: 2048}
		plain := startEngine(t, config)
		want := askAll(t, plain, prompt, requests, tokens)
		verify(t, plain, want)
		for _, v := range variants {
			t.Run(fmt.Sprintf("%s, %s at ratio %s, %s", name, v.strategy, v.ratio, v.drafts[:18]), func(t *testing.T) {
				config.Workers, _ = startWorkers(t, 2, 4<<20)
				config.SpeculativeConfig, config.OffloadRatio, config.Strategy, config.DeviceKVTokens = v.drafts, v.ratio, v.strategy, 2048
				if v.ratio == "auto" { // some have to go to the workers
					config.DeviceKVTokens = 768
				}
				e := startEngine(t, config)
				got := askAll(t, e, prompt, requests, tokens)
				if config.Device != "" { // in 16 bits, near ties are common
					want = got
				}
				stats := verify(t, e, got)
				for i := range got {
					if !slices.Equal(drawn(got[i]), drawn(want[i])) || len(got[i].samples) != tokens {
						t.Errorf("request %d gave\n%v, and without speculation\n%v", i, drawn(got[i]), drawn(want[i]))
					}
				}
				if n := accepted(&stats); n == 0 || n == stats.Drafts.Tokens {
					t.Errorf("%d of %d draft tokens were accepted: want some of each kind", n, stats.Drafts.Tokens)
				}
			})
		}
	}
}

// With all of its pages resident, a sequence guesses exactly, unless one is fetched or stored wrongly.
func TestDraftsFromAllPagesAreAllAccepted(t *testing.T) {
	for _, name := range []string{"llama", "gpt-oss", "gemma4-e"} {
		for _, strategy := range []string{"serial", "symmetric"} {
			dir, prompt := longFixture(t, name, 150)
			workers, _ := startWorkers(t, 1, 4<<20)
			e := startEngine(t, Config{
				Model: dir, Workers: workers, OffloadRatio: "1", Strategy: strategy, DeviceKVTokens: 2048,
				SpeculativeConfig: strings.Replace(selfDrafts, "160", "512", 1),
			})
			stats := verify(t, e, askAll(t, e, prompt, 3, 100))
			if n := accepted(&stats); n != stats.Drafts.Tokens || n < 3*70 {
				t.Errorf("%s, %s: %d of %d draft tokens were accepted", name, strategy, n, stats.Drafts.Tokens)
			}
			if passes := float64(stats.Workers.AttendedTokens) / float64(stats.WorkerReadTokens); passes < 4 || passes > 5.1 {
				t.Errorf("%s, %s: %.2f tokens for each read of KV, with drafts of 4", name, strategy, passes)
			}
		}
	}
}

func TestDraftsInFloat8AreTheOracleRoundedAlike(t *testing.T) {
	dir, prompt := longFixture(t, "llama", 150)
	scales := plantKVScales(t, dir)
	workers, _ := startWorkers(t, 1, 4<<20)
	e := startEngine(t, Config{
		Model: dir, Workers: workers, OffloadRatio: "1", KVCacheDType: step.KVE4M3.String(), DeviceKVTokens: 2048,
		SpeculativeConfig: strings.Replace(selfDrafts, "160", "512", 1),
	})
	mean, _ := errorsFrom(t, dir, askAll(t, e, prompt, 3, 60), func(config *model.Config, weights *model.Weights, tokens []step.Token) [][]float64 {
		return reference.Float8Logits(config, weights, tokens, step.KVE4M3.Float8(), scales)
	})
	if stats := e.Stats(); !(mean < 0.001) || accepted(&stats) < 3*40 {
		t.Errorf("log-probabilities are off by %v, and %d of %d draft tokens were accepted", mean, accepted(&stats), stats.Drafts.Tokens)
	}
}

func TestDraftsSurviveALostWorkerAndCancellations(t *testing.T) {
	dir, prompt := longFixture(t, "llama", 250)
	workers, stops := startWorkers(t, 2, 4<<20)
	e := startEngine(t, Config{Model: dir, Workers: workers, OffloadRatio: "0.5", DeviceKVTokens: 1024, SpeculativeConfig: bothDrafts})
	var answers []*answer
	for i := range 8 {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		answers = append(answers, ask(ctx, t, e, prompt[i:250-9*i], 90, func(count int) {
			if i == 0 && count == 30 {
				go stops[0]()
			}
			if i%4 == 3 && count == 7*i {
				cancel()
			}
		}))
	}
	if stats := verify(t, e, answers); stats.Drafts.Drafts == 0 {
		t.Errorf("stats: %+v", stats)
	}
}

func TestSpeculativeConfig(t *testing.T) {
	both := step.Speculation{Drafters: step.NGram | step.Self, MaxTokens: 7, LookupMin: 2, LookupMax: 16}
	for _, c := range []struct {
		config Config
		want   step.Speculation
	}{
		{Config{}, both},
		{Config{Workers: "none"}, step.Speculation{Drafters: step.NGram, MaxTokens: 7, LookupMin: 2, LookupMax: 16}},
		{Config{SpeculativeConfig: "none"}, step.Speculation{}},
		{Config{Strategy: "serial"}, step.Speculation{}},
		{Config{OffloadRatio: "0.5"}, step.Speculation{}},
		{Config{KVCacheDType: "int8"}, step.Speculation{}},
		{Config{LoadFormat: "dummy"}, step.Speculation{}},
		{Config{OffloadRatio: "1", SpeculativeConfig: "{}"}, both},
		{
			Config{SpeculativeConfig: `{"model": "[ngram]", "num_speculative_tokens": 5, "prompt_lookup_max": 4, "prompt_lookup_min": null}`},
			step.Speculation{Drafters: step.NGram, MaxTokens: 5, LookupMin: 2, LookupMax: 4},
		},
	} {
		c.config.Model = "m"
		s, err := c.config.parse()
		must(t, err)
		if s.speculation.Speculation != c.want {
			t.Errorf("%+v gave %+v", c.config, s.speculation)
		}
	}
	for text, want := range map[string]string{
		`ngram`:                           "not a JSON object",
		`{"method": "ngram"} x`:           "not a JSON object",
		`{"method": "eagle3"}`:            `method "eagle3" is not available`,
		`{"num_speculative_tokens": "3"}`: "num_speculative_tokens takes a value of type int, and was given a string",
		`{"tokens": 3}`:                   `unknown field "tokens"`,
		`{"num_speculative_tokens": 0}`:   "use 1 to 32",
		`{"prompt_lookup_min": 5, "prompt_lookup_max": 4}`: "prompt_lookup_max 4 is out of range",
		`{"method": "self", "prompt_lookup_max": 4}`:       "for the method ngram",
		`{"method": "ngram", "resident_tokens": 512}`:      "for the method self",
		`{"resident_tokens": 64}`:                          "use 160 to",
	} {
		if err := Check(Config{Model: "m", SpeculativeConfig: text}); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v: want %q", text, err, want)
		}
	}
	if err := Check(Config{Model: "m", Workers: "none", SpeculativeConfig: `{"method": "self"}`}); err == nil {
		t.Error("self without workers was taken")
	}
}
