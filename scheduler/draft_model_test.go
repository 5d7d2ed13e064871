package scheduler

import (
	"context"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/device/cuda/driver"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
)

func draftsBy(dir, more string) string {
	return fmt.Sprintf(`{"model": %q, "num_speculative_tokens": 4, "fixed_length": true%s}`, dir, more)
}

// sameTokens compares only in float32, since near ties are common in 16 bits.
func sameTokens(t *testing.T, got, want []*answer) {
	t.Helper()
	for i := range got {
		<-got[i].done
		<-want[i].done
		must(t, got[i].err)
		if len(got[i].samples) != len(want[i].samples) || anyDevice() == "" && !slices.Equal(drawn(got[i]), drawn(want[i])) {
			t.Errorf("request %d gave\n%v, and without speculation\n%v", i, drawn(got[i]), drawn(want[i]))
		}
	}
}

func TestADraftModelChangesNoToken(t *testing.T) {
	dir, prompt := longFixture(t, "llama", 150)
	const requests, tokens = 4, 40
	base := Config{Model: dir, Device: anyDevice(), Workers: "none", SpeculativeConfig: "none", MaxNumBatchedTokens: 64, DeviceKVTokens: 2048}
	want := askAll(t, startEngine(t, base), prompt, requests, tokens)
	for name, c := range map[string]struct {
		drafts, ratio string
		kvTokens      int
		exact         bool
		leastDrafted  uint64
	}{
		"itself":               {drafts: draftsBy(dir, ""), exact: true, leastDrafted: 60},
		"itself, offloaded":    {drafts: draftsBy(dir, ""), ratio: "1", exact: true, leastDrafted: 60},
		"itself, preempted":    {drafts: draftsBy(dir, `, "draft_kv_tokens": 1024`), kvTokens: 288, exact: true, leastDrafted: 30},
		"itself, a small pool": {drafts: draftsBy(dir, `, "draft_kv_tokens": 256`), exact: true, leastDrafted: 20},
		"itself, a short one":  {drafts: draftsBy(dir, `, "max_model_len": 140, "enforce_eager": true`), exact: true, leastDrafted: 10},
		"with windows":         {drafts: draftsBy(testmodel.Named(t, "gemma3").Dir, ""), ratio: "0.5", leastDrafted: 200},
	} {
		t.Run(name, func(t *testing.T) {
			config := base
			config.SpeculativeConfig, config.OffloadRatio = c.drafts, c.ratio
			if c.ratio != "" {
				config.Workers, _ = startWorkers(t, 1, 4<<20)
			}
			if c.kvTokens != 0 {
				config.DeviceKVTokens = c.kvTokens
			}
			e := startEngine(t, config)
			got := askAll(t, e, prompt, requests, tokens)
			stats := verify(t, e, got)
			sameTokens(t, got, want)
			share := 1.0
			if anyDevice() != "" {
				share = 0.8
			}
			if n, all := accepted(&stats), stats.Drafts.Tokens; all < c.leastDrafted || c.exact != (float64(n) >= share*float64(all)) {
				t.Errorf("%d of %d draft tokens were accepted", n, all)
			}
			if c.kvTokens != 0 && stats.Preemptions == 0 {
				t.Error("nothing was preempted")
			}
		})
	}
}

func TestADraftModelDraftsForAModelWithARecurrentState(t *testing.T) {
	dir, prompt := longFixture(t, "qwen3.5", 60)
	config := Config{Model: dir, Workers: "none", DeviceKVTokens: 1024, MaxNumSeqs: 4, SpeculativeConfig: "none"}
	want := askAll(t, startEngine(t, config), prompt, 2, 60)
	config.SpeculativeConfig = draftsBy(testmodel.Named(t, "llama").Dir, "")
	e := startEngine(t, config)
	sameTokens(t, askAll(t, e, prompt, 2, 60), want)
	if stats := e.Stats(); accepted(&stats) == 0 {
		t.Errorf("none of %d draft tokens was accepted", stats.Drafts.Tokens)
	}
}

// Each model could use many times the room that the GPU is allowed here.
func TestADraftModelStaysWithinTheMemoryUtilization(t *testing.T) {
	if anyDevice() == "" {
		t.Skip("it needs a CUDA driver")
	}
	dir, prompt := longFixture(t, "llama", 10)
	gpu, err := driver.Open()
	must(t, err)
	defer func() { must(t, gpu.Close()) }()
	used := func() (share float64, total int64) {
		gpu.Enter()
		defer gpu.Leave()
		free, total := gpu.MemInfo()
		return 1 - float64(free)/float64(total), total
	}
	const roomBytes, graphBytes = 128 << 20, 8 << 20 // the served model's graphs come after its pool
	before, total := used()
	limit := before + roomBytes/float64(total)
	e := startEngine(t, Config{
		Model: dir, Device: "cuda", Workers: "none", GPUMemoryUtilization: limit, MaxNumSeqs: 16384, MaxNumBatchedTokens: 16, SpeculativeConfig: draftsBy(dir, ""),
	})
	if after, _ := used(); math.Abs(after-limit)*float64(total) > graphBytes {
		t.Errorf("%.4f of the GPU is in use, with a limit of %.4f", after, limit)
	}
	if stats := verify(t, e, askAll(t, e, prompt, 1, 12)); accepted(&stats) == 0 {
		t.Error("no draft token was accepted")
	}
}

// The pool holds one of these requests, so each is drafted for only if those before it have been forgotten.
func TestADraftModelForgetsRequestsThatEnd(t *testing.T) {
	dir, prompt := longFixture(t, "llama", 130)
	e := startEngine(t, Config{Model: dir, Device: anyDevice(), Workers: "none", DeviceKVTokens: 1024, SpeculativeConfig: draftsBy(dir, `, "draft_kv_tokens": 256`)})
	var before uint64
	for i := range 4 {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		stats := verify(t, e, []*answer{ask(ctx, t, e, prompt[i:], 40, func(count int) {
			if i%2 == 0 && count == 20 {
				cancel()
			}
		})})
		if accepted(&stats) < before+8 {
			t.Errorf("request %d had %d draft tokens accepted", i, accepted(&stats)-before)
		}
		before = accepted(&stats)
	}
}

// parityGuide allows only ids whose parity is that of the answer's length, and favours the last id.
type parityGuide struct {
	*answer
	vocab int
}

func (g parityGuide) Steer(sampling *step.Sampling) (bool, error) {
	return g.SteerDraft(nil, sampling), nil
}

func (g parityGuide) SteerDraft(draft []step.Token, sampling *step.Sampling) bool {
	length := len(g.samples) + len(draft)
	if len(draft) > 0 && int(draft[len(draft)-1])%2 == length%2 {
		return false
	}
	sampling.Allowed = slices.Repeat([]uint32{0x55555555 << (length % 2)}, (g.vocab+31)/32)
	sampling.Edits = []step.Edit{{Token: step.Token(g.vocab - 1), Penalty: 1, Bias: 3}}
	return true
}

func askGuided(t *testing.T, e service, prompt []step.Token) []*answer {
	a := &answer{prompt: prompt, done: make(chan struct{})}
	must(t, e.Submit(t.Context(), &step.Request{
		Prompt: prompt, MaxTokens: 41, IgnoreEOS: true, Sampling: step.Sampling{Temperature: 1, TopP: 1, Seed: 3}, Sink: a, Guide: parityGuide{a, e.info.Vocab},
	}))
	<-a.done
	return []*answer{a}
}

func TestADraftModelFollowsAGuide(t *testing.T) {
	dir, prompt := longFixture(t, "llama", 20)
	config := Config{Model: dir, Workers: "none", DeviceKVTokens: 1024, SpeculativeConfig: draftsBy(dir, "")}
	e := startEngine(t, config)
	config.SpeculativeConfig = "none"
	sameTokens(t, askGuided(t, e, prompt), askGuided(t, startEngine(t, config), prompt))
	if stats := e.Stats(); accepted(&stats) != 32 || stats.Drafts.Drafts != 8 {
		t.Errorf("%d tokens of %d drafts were accepted: want all 32 of 8", accepted(&stats), stats.Drafts.Drafts)
	}
}

// paddedModel returns a folder without weights, whose tokenizer has some letters.
func paddedModel(t *testing.T, vocab int, letters string) string {
	config, err := os.ReadFile(filepath.Join(testmodel.Named(t, "llama").Dir, "config.json"))
	must(t, err)
	ids := map[string]int{}
	for id, letter := range letters {
		ids[string(letter)] = id
	}
	spelt, err := json.Marshal(ids)
	must(t, err)
	dir := t.TempDir()
	for name, text := range map[string]string{
		"config.json": strings.Replace(string(config), `"vocab_size": 101`, fmt.Sprintf(`"vocab_size": %d`, vocab), 1),
		"tokenizer.json": fmt.Sprintf(`{"model": {"type": "BPE", "vocab": %s, "merges": []}, "decoder": {"type": "ByteLevel"},
			"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true}}`, spelt),
	} {
		must(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	return dir
}

func TestADraftModelMayBePaddedDifferently(t *testing.T) {
	for _, vocabs := range [][2]int{{64, 192}, {192, 64}} {
		config := Config{Model: paddedModel(t, vocabs[0], "abc"), LoadFormat: "dummy", Device: anyDevice(), Workers: "none", DeviceKVTokens: 1024, SpeculativeConfig: "none"}
		plain := startEngine(t, config)
		config.SpeculativeConfig = draftsBy(paddedModel(t, vocabs[1], "abc"), "")
		e := startEngine(t, config)
		prompt := slices.Repeat([]step.Token{1, 2, step.Token(vocabs[0] - 1)}, 10)
		sameTokens(t, askAll(t, e, prompt, 2, 30), askAll(t, plain, prompt, 2, 30))
		sameTokens(t, askGuided(t, e, prompt), askGuided(t, plain, prompt))
		if e.Stats().Drafts.Drafts == 0 {
			t.Errorf("with %v ids, nothing was drafted", vocabs)
		}
	}
}

func TestADraftModelIsRefusedWithTheReason(t *testing.T) {
	dir := paddedModel(t, 64, "abc")
	for text, want := range map[string]string{
		`{"method": "draft_model"}`:                        "needs a model",
		`{"method": "ngram", "model": "m"}`:                "model is for the method draft_model",
		`{"method": "ngram", "revision": "main"}`:          "are for the method draft_model",
		draftsBy(dir, `, "draft_tensor_parallel_size": 2`): "one device",
		draftsBy(dir, `, "code_revision": "main"`):         "runs no code",
		draftsBy(dir, `, "quantization": "awq"`):           "awq",
		draftsBy(dir, `, "max_model_len": 1000000`):        "positions that it was made for",
		draftsBy(paddedModel(t, 64, "acb"), ""):            `id 1 is "c" in it and "b" there`,
		draftsBy(testmodel.Named(t, "llama").Dir, ""):      "without both tokenizers",
		draftsBy(testmodel.Named(t, "qwen3.5").Dir, ""):    "recurrent state",
	} {
		e, err := NewEngine(t.Context(), Config{Model: dir, LoadFormat: "dummy", Device: "cpu", Workers: "none", SpeculativeConfig: text})
		if err == nil {
			must(t, e.Close())
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v: want %q", text, err, want)
		}
	}
}
