package scheduler

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
)

const mtpDrafts = `{"method": "mtp", "num_speculative_tokens": 3, "fixed_length": true}`

// expectedDrafts returns what PyTorch's drafts come to, for a fixture's answer.
func expectedDrafts(f testmodel.MTP) (stats step.DraftStats) {
	for last := 0; last < len(f.Answer)-2; last++ {
		draft := f.Drafts[last][:min(len(f.Drafts[last]), len(f.Answer)-2-last)]
		stats.Drafts++
		stats.Tokens += uint64(len(draft))
		for i, logits := range draft {
			if logits[f.Answer[last+1]] != slices.Max(logits) {
				break
			}
			stats.Accepted[i]++
			last++
		}
	}
	return stats
}

func TestAnMTPHeadsDraftsAreThoseOfPyTorch(t *testing.T) {
	for _, c := range []struct {
		name, ratio, strategy string
		requests              int
	}{
		{"qwen3.5", "0", "auto", 1}, {"qwen3.5-moe", "0", "auto", 3},
		{"qwen3.5", "1", "symmetric", 3}, {"qwen3.5", "0.5", "delayed", 3},
	} {
		t.Run(fmt.Sprint(c), func(t *testing.T) {
			f := testmodel.WithMTP(t, c.name)
			workers, _ := startWorkers(t, 1, 1<<20)
			config := Config{
				Model: f.Dir, Workers: workers, OffloadRatio: c.ratio, Strategy: c.strategy, SpeculativeConfig: mtpDrafts,
				DeviceKVTokens: 1024, MaxNumBatchedTokens: 24, MaxNumSeqs: 4, NoEnablePrefixCaching: true,
			}
			if c.requests > 1 { // so that no draft is cut for a prompt
				config.MaxNumBatchedTokens = 192
			}
			e := startEngine(t, config)
			var answers []*answer
			var want step.DraftStats
			for range c.requests {
				a := &answer{prompt: f.Prompt, done: make(chan struct{})}
				must(t, e.Submit(t.Context(), &step.Request{Prompt: f.Prompt, MaxTokens: len(f.Answer), IgnoreEOS: true, Sampling: step.Sampling{TopP: 1, Logprobs: true}, Sink: a}))
				answers = append(answers, a)
				each := expectedDrafts(f)
				want.Drafts, want.Tokens = want.Drafts+each.Drafts, want.Tokens+each.Tokens
				for i, n := range each.Accepted {
					want.Accepted[i] += n
				}
			}
			stats := verify(t, e, answers)
			for _, a := range answers {
				if !slices.Equal(drawn(a), f.Answer) {
					t.Errorf("got %v, and transformers %v", drawn(a), f.Answer)
				}
			}
			t.Logf("%d of %d draft tokens were accepted", accepted(&stats), stats.Drafts.Tokens)
			if n := accepted(&stats); stats.Drafts != want || 2*n < want.Tokens || n == want.Tokens {
				t.Errorf("got %v, want %v, and that most but not all are accepted", stats.Drafts, want)
			}
		})
	}
}

// Here the head has too few pages, starts after cache hits, and loses sequences that are preempted or whose worker fails.
func TestMTPWithStatesChangesNoToken(t *testing.T) {
	f := testmodel.WithMTP(t, "qwen3.5")
	_, prompt := longFixture(t, "qwen3.5", 150)
	const requests, tokens = 4, 40
	config := Config{Model: f.Dir, Device: anyDevice(), Workers: "none", SpeculativeConfig: "none", MaxNumBatchedTokens: 128, DeviceKVTokens: 1024}
	plain := startEngine(t, config)
	want := askAll(t, plain, prompt, requests, tokens)
	verify(t, plain, want)
	variants := []draftVariant{{mtpDrafts, "0.5", "delayed"}, {mtpDrafts, "0", "auto"}, {mtpDrafts, "auto", "stream"}, {`{"method": "qwen3_next_mtp"}`, "auto", "auto"}}
	if anyDevice() != "" { // the stand-in is slow
		variants = variants[:1]
	}
	for _, v := range variants {
		t.Run(fmt.Sprint(v), func(t *testing.T) {
			var stops []func()
			config.Workers, stops = startWorkers(t, 2, 1<<20)
			config.SpeculativeConfig, config.OffloadRatio, config.Strategy, config.DeviceKVTokens = v.drafts, v.ratio, v.strategy, 512
			e := startEngine(t, config)
			var stats step.Stats
			for round := range 2 {
				got := askAll(t, e, prompt, requests, tokens)
				if round == 1 {
					stops[0]()
				}
				stats = verify(t, e, got)
				for i := range got {
					if config.Device == "" && !slices.Equal(drawn(got[i]), drawn(want[i])) { // in 16 bits, near ties are common
						t.Errorf("request %d gave\n%v, and without speculation\n%v", i, drawn(got[i]), drawn(want[i]))
					}
				}
			}
			if v.drafts == mtpDrafts && (accepted(&stats) == 0 || stats.Drafts.Drafts < requests*tokens) {
				t.Errorf("stats: %+v", stats)
			}
		})
	}
}

func TestMTPWithStatesDraftsInOtherFormats(t *testing.T) {
	f := testmodel.WithMTP(t, "qwen3.5-moe")
	for name, config := range map[string]Config{
		"FP8 weights": {Quantization: "fp8"}, "FP8 KV": {KVCacheDType: "fp8"}, "experts on the host": {CPUMoE: true, StreamExperts: "none"},
	} {
		t.Run(name, func(t *testing.T) {
			config.Model, config.Device, config.Workers, config.SpeculativeConfig = f.Dir, anyDevice(), "none", mtpDrafts
			config.DeviceKVTokens, config.MaxNumBatchedTokens, config.MaxNumSeqs, config.NoEnablePrefixCaching = 256, 64, 1, true
			e := startEngine(t, config)
			// The head has learnt one answer, which rounding could leave. So each request is given a part of it, and has one draft.
			const requests = 12
			var learnt uint64 // requests that stayed with that answer, where PyTorch's draft is right
			for i := range requests {
				a := &answer{done: make(chan struct{})}
				must(t, e.Submit(t.Context(), &step.Request{Prompt: slices.Concat(f.Prompt, f.Answer[:i]), MaxTokens: 3, IgnoreEOS: true, Sampling: step.Sampling{TopP: 1}, Sink: a}))
				<-a.done
				must(t, a.err)
				if logits := f.Drafts[i][0]; slices.Equal(drawn(a)[:2], f.Answer[i:i+2]) && logits[f.Answer[i+1]] == slices.Max(logits) {
					learnt++
				}
			}
			drafts := e.Stats().Drafts
			t.Logf("%d drafts were accepted, and %d answers were the learnt one", drafts.Accepted[0], learnt)
			if drafts.Drafts != requests || learnt < requests/4 || drafts.Accepted[0] < learnt {
				t.Errorf("stats: %+v", drafts)
			}
		})
	}
}

func TestOnlyMTPNeedsAHead(t *testing.T) {
	missing := testmodel.WithMTP(t, "qwen3.5-moe").Dir
	must(t, os.Remove(filepath.Join(missing, "mtp.safetensors")))
	for dir, want := range map[string]string{
		testmodel.Named(t, "llama").Dir:           "LlamaForCausalLM has no MTP head",
		testmodel.Named(t, "qwen3.5-moe").Dir:     "the checkpoint has no MTP head",
		missing:                                   "the checkpoint has no MTP head",
		testmodel.Named(t, "qwen3.5").Dir:         "the tensor mtp.pre_fc_norm_embedding.weight is missing",
		"../model/gguf/testdata/qwen3.5-moe.gguf": "the checkpoint has no MTP head",
	} {
		_, err := NewEngine(t.Context(), Config{Model: dir, Device: "cpu", Workers: "none", SpeculativeConfig: `{"method": "qwen3_5_mtp"}`})
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	startEngine(t, Config{Model: missing, Workers: "none", SpeculativeConfig: "none"})
}
