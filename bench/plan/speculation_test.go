package plan

import (
	"bytes"
	"math"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/bench/results"
)

func TestDraftsAreAcceptedAtTheAssumedRate(t *testing.T) {
	for _, method := range []string{"self", "ngram"} {
		config := `{"method":"` + method + `","num_speculative_tokens":3,"fixed_length":true}`
		r, text := predict(t, small("a10g", func(c *Config) {
			c.Model, c.SpeculativeConfig, c.AcceptanceRate, c.OffloadRatio, c.DeviceKVTokens = "llama-3.2-1b", config, new(0.6), "1", 2048
			c.Load.NumPrompts, c.Load.InputTokens, c.Load.OutputTokens = 4, 2100, 1000
		}))
		if got, want := r.strategies[1].Length, 1+0.6+0.36+0.216; !(math.Abs(got-want) < 0.1) {
			t.Errorf("%s: a draft gives %.2f tokens, want %.2f", method, got, want)
		}
		if baseline := r.strategies[0].SpeculativeConfig; (baseline == config) != (method == "ngram") {
			t.Errorf("%s: gpu-only has %s", method, baseline)
		}
		var data bytes.Buffer
		if err := results.WriteJSON(&data, r); err != nil {
			t.Fatal(err)
		}
		for _, want := range []string{"ASSUMED acceptance rate of 0.6", "--speculative-config '" + config + "'", `"assumed_acceptance_rate": 0.6`} {
			if !strings.Contains(text+data.String(), want) {
				t.Errorf("want %q in\n%s%s", want, text, &data)
			}
		}
	}
}

func TestWithoutARateNothingIsDrafted(t *testing.T) {
	r, text := predict(t, small("a10g", func(c *Config) { c.DeviceKVTokens = 1024 }))
	if r.strategies[1].Drafts != nil || !strings.Contains(text, "No speculation is predicted") || !strings.Contains(text, "--speculative-config none") {
		t.Error(text)
	}
}

func TestAnMTPHeadIsCountedAndDrafts(t *testing.T) {
	plan := func(config string) *Result {
		r, _ := predict(t, small("h100", func(c *Config) {
			c.Model, c.SpeculativeConfig, c.AcceptanceRate, c.OffloadRatio, c.DeviceKVTokens = "qwen3.5-27b", config, new(0.6), "1", 8192
			c.Load.NumPrompts, c.Load.InputTokens, c.Load.OutputTokens = 4, 100, 600
		}))
		return r
	}
	with, without := plan(`{"method":"mtp","num_speculative_tokens":3,"fixed_length":true}`), plan(`{"method":"self"}`)
	const hidden, queries, keys, ffn = 5120, 24 * 256, 4 * 256, 17408
	if got, want := with.hardware.weightBytes-without.hardware.weightBytes, int64(2*hidden*(2*hidden+3*queries+2*keys+3*ffn)); got != want {
		t.Errorf("the head takes %d bytes, want %d", got, want)
	}
	if got, want := with.strategies[0].Length, 1+0.6+0.36+0.216; !(math.Abs(got-want) < 0.1) {
		t.Errorf("a draft gives %.2f tokens, want %.2f", got, want)
	}
}
