package scheduler

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/model/testmodel"
)

func TestSparseAttentionReadsLessAndDraftsChangeNothing(t *testing.T) {
	const requests, tokens = 2, 40
	dir, prompt := longFixture(t, "llama", 440)
	run := func(sparse int, drafts string) ([]*answer, float64) {
		workers, _ := startWorkers(t, 1, 4<<20)
		e := startEngine(t, Config{
			Model: dir, Workers: workers, OffloadRatio: "1", Strategy: "serial", DeviceKVTokens: 1024, SparseAttentionTokens: sparse, SpeculativeConfig: drafts,
		})
		answers := askAll(t, e, prompt, requests, tokens)
		for _, a := range answers {
			<-a.done
			must(t, a.err)
		}
		stats := e.Stats()
		if e.Device().SparseTokens != sparse || drafts != "none" && stats.Drafts.Tokens == 0 {
			t.Errorf("%s: %+v, %+v", drafts, e.Device(), stats.Drafts)
		}
		return answers, float64(stats.WorkerReadTokens) / float64(stats.Workers.AttendedTokens)
	}
	exact, _ := run(0, "none")
	want, share := run(256, "none")
	if !(share > 0.5 && share < 0.7) {
		t.Errorf("workers read %v of contexts of about 450 tokens", share)
	}
	off := func(i int) float64 {
		return math.Abs(float64(want[0].samples[i].Logprob - exact[0].samples[i].Logprob))
	}
	if !(off(0) < 0.002 && off(1)+off(2)+off(3) > 0.05) {
		t.Errorf("only the prompt should be exact, and the first tokens are off by %v, %v, %v and %v", off(0), off(1), off(2), off(3))
	}
	for _, drafts := range []string{selfDrafts, ngramDrafts} {
		got, _ := run(256, drafts)
		for i := range got {
			if !slices.Equal(drawn(got[i]), drawn(want[i])) {
				t.Errorf("%s gave\n%v, and without speculation\n%v", drafts, drawn(got[i]), drawn(want[i]))
			}
		}
	}
}

func TestSparseAttentionIsRefusedWhereItHasNoEffect(t *testing.T) {
	for text, config := range map[string]Config{
		"--workers is none":       {SparseAttentionTokens: 256, Workers: "none"},
		"--strategy gpu-only":     {SparseAttentionTokens: 256, Strategy: "gpu-only"},
		"--strategy stream":       {SparseAttentionTokens: 256, Strategy: "stream"},
		"--offload-ratio 0":       {SparseAttentionTokens: 256, OffloadRatio: "0"},
		"1000: use a multiple":    {SparseAttentionTokens: 1000},
		"-32: use a multiple":     {SparseAttentionTokens: -32},
		"would leave nothing out": {SparseAttentionTokens: 256, MaxModelLen: 256},
	} {
		config.Model = testmodel.Named(t, "llama").Dir
		if _, err := NewEngine(t.Context(), config); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("%s: %v", text, err)
		}
	}
}
