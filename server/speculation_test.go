package server

import (
	"maps"
	"math"
	"slices"
	"testing"

	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/scheduler"
)

func TestSpeculationKeepsGrammarsPenaltiesStopsAndLogprobs(t *testing.T) {
	if race.Enabled {
		t.Skip("the real model is too slow under the race detector")
	}
	dir := testmodel.Fetch(t, testmodel.SmolLM2)
	start := func(drafts string) (*harness, *scheduler.Engine) {
		engine, err := scheduler.NewEngine(t.Context(), scheduler.Config{
			Model: dir, DType: "float32", Device: "cpu", Workers: "none", DeviceKVTokens: 1024, MaxNumBatchedTokens: 32, SpeculativeConfig: drafts,
		})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = engine.Close() })
		return serveEngine(t, engine.Service(), Config{}), engine
	}
	plain, _ := start("none")
	drafting, engine := start(`{"method": "ngram", "num_speculative_tokens": 4, "fixed_length": true}`)
	const record = `{"name": "red apple pie", "kind": "red apple pie"}`
	for name, fields := range map[string]map[string]any{
		"penalties": {"repetition_penalty": 1.05, "frequency_penalty": 0.2, "min_tokens": 8},
		"stop":      {"stop": []string{`e pie", "k`}},
		"grammar": {"response_format": map[string]any{"type": "json_schema", "json_schema": map[string]any{"name": "r", "schema": map[string]any{
			"type": "object", "required": []string{"name"}, "additionalProperties": false, "properties": map[string]any{"name": map[string]any{"type": "string"}},
		}}}},
	} {
		maps.Copy(fields, map[string]any{"prompt": record + "\n" + record + "\n", "max_tokens": 20, "logprobs": 0})
		before := engine.Service().Stats().Drafts
		want, got := plain.ask(completionsPath, fields, false, nil), drafting.ask(completionsPath, fields, true, nil)
		near := func(a, b float64) bool { return math.Abs(a-b) < 0.01 }
		if !slices.Equal(got.ids, want.ids) || !slices.EqualFunc(got.logprobs, want.logprobs, near) {
			t.Errorf("%s: got %+v, and without speculation %+v", name, got, want)
		}
		if after := engine.Service().Stats().Drafts; after.Accepted[0] == before.Accepted[0] {
			t.Errorf("%s: no draft was accepted", name)
		}
	}
}
