package scheduler

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

// This file reads --speculative-config.

const (
	// With defaultDraft tokens, a chunk that verifies them has eight rows.
	defaultDraft                       = 7
	defaultLookupMin, defaultLookupMax = 2, 16
	maxLookup                          = 256
)

// speculativeConfig is the flag's JSON. The keys before FixedLength are vLLM's.
type speculativeConfig struct {
	Method    string `json:"method"`
	Model     string `json:"model"`
	Tokens    *int   `json:"num_speculative_tokens"`
	LookupMin int    `json:"prompt_lookup_min"`
	LookupMax int    `json:"prompt_lookup_max"`

	FixedLength    bool `json:"fixed_length"`
	ResidentTokens int  `json:"resident_tokens"`

	draftModelConfig
}

// refusedKeys is vLLM's other keys, with why each does not apply.
var refusedKeys = map[string]string{
	"code_revision":                "nearkv runs no code from a checkpoint",
	"tensor_parallel_size":         "nearkv uses one device",
	"use_local_argmax_reduction":   "nearkv uses one device",
	"attention_backend":            "nearkv has its own kernels",
	"moe_backend":                  "nearkv has its own kernels",
	"draft_load_config":            "a draft model is loaded as the served one is",
	"disable_by_batch_size":        "drafts stop by themselves when a batch is too large for them to pay",
	"disable_padded_drafter_batch": "drafts are never padded",
	"parallel_drafting":            "a draft model draws one token in a pass",
	"draft_sample_method":          "a draft is drawn with its request's own sampling and seed",
	"rejection_sample_method":      "a draft token is accepted when it equals the served model's draw",
}

// speculationSettings is --speculative-config, parsed.
type speculationSettings struct {
	step.Speculation
	model string // that drafts
	draft draftModelConfig
}

// parseSpeculation runs after parsePlacement and parseKVFormat.
func (s *settings) parseSpeculation() (err error) {
	var c speculativeConfig
	switch text := strings.TrimSpace(s.SpeculativeConfig); {
	case text == "none":
		return nil
	case isAuto(text) && s.kvFormat == step.KVInt8: // a rejected key could coarsen the scales of its page
		return nil
	case isAuto(text):
		// Whoever fixes a strategy or a ratio is comparing it with others, and what dummy weights accept says nothing.
		if s.strategy != step.Auto || s.ratio != freePlacement || s.Policy != nil || s.dummy {
			return nil
		}
	default:
		c, err = decodeSpeculation(text)
	}
	if err == nil {
		s.speculation.Speculation, err = s.checkSpeculation(c)
		s.speculation.model, s.speculation.draft = c.Model, c.draftModelConfig
	}
	if err != nil {
		return fmt.Errorf("--speculative-config: %w", err)
	}
	return nil
}

func decodeSpeculation(text string) (c speculativeConfig, err error) {
	if !json.Valid([]byte(text)) || !strings.HasPrefix(text, "{") {
		return c, fmt.Errorf(`%q is not a JSON object: use auto, none, or one such as '{"method": "ngram", "num_speculative_tokens": 5}'`, text)
	}
	var keys map[string]json.RawMessage
	if err := json.Unmarshal([]byte(text), &keys); err != nil {
		return c, err
	}
	for _, key := range slices.Sorted(maps.Keys(keys)) {
		if reason := refusedKeys[key]; reason != "" {
			return c, fmt.Errorf("leave %s out: %s", key, reason)
		}
	}
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	err = decoder.Decode(&c)
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return c, fmt.Errorf("%s takes a value of type %v, and was given a %s", wrong.Field, wrong.Type, wrong.Value)
	}
	if err != nil {
		return c, fmt.Errorf("%w; the keys are method, model, num_speculative_tokens, prompt_lookup_min, prompt_lookup_max, fixed_length, resident_tokens, "+
			"revision, quantization, max_model_len, enforce_eager, draft_tensor_parallel_size and draft_kv_tokens", err)
	}
	return c, nil
}

func (s *settings) checkSpeculation(c speculativeConfig) (step.Speculation, error) {
	if c.Model == "ngram" || c.Model == "[ngram]" { // as vLLM allows
		c.Method, c.Model = cmp.Or(c.Method, "ngram"), ""
	}
	if c.Model != "" {
		c.Method = cmp.Or(c.Method, "draft_model")
	}
	methods := map[string]step.Drafters{
		"auto": step.NGram | step.Self, "ngram": step.NGram, "self": step.Self, "draft_model": step.DraftModel,
		"mtp": step.MTP, "qwen3_next_mtp": step.MTP, "qwen3_5_mtp": step.MTP, // vLLM's older names
	}
	p := step.Speculation{
		Drafters: methods[cmp.Or(c.Method, "auto")], MaxTokens: *cmp.Or(c.Tokens, new(defaultDraft)), FixedLength: c.FixedLength,
		LookupMin:      cmp.Or(c.LookupMin, min(defaultLookupMin, cmp.Or(c.LookupMax, defaultLookupMin))),
		LookupMax:      cmp.Or(c.LookupMax, max(defaultLookupMax, c.LookupMin)),
		ResidentTokens: c.ResidentTokens,
	}
	offloads := s.ratio != 0 && (s.spawns || len(s.addresses) > 0)
	switch {
	case p.Drafters == 0:
		return p, oneOf("method", c.Method, "auto", "ngram", "self", "draft_model", "mtp")
	case p.MaxTokens < 1 || p.MaxTokens > step.MaxDraft:
		return p, fmt.Errorf("num_speculative_tokens %d is out of range: use 1 to %d", p.MaxTokens, step.MaxDraft)
	case c.LookupMin|c.LookupMax != 0 && !p.Drafters.Has(step.NGram):
		return p, errors.New("prompt_lookup_min and prompt_lookup_max are for the method ngram")
	case c.ResidentTokens != 0 && !p.Drafters.Has(step.Self):
		return p, errors.New("resident_tokens is for the method self")
	case !offloads && (p.Drafters == step.Self || c.ResidentTokens != 0):
		return p, errors.New("the method self drafts for sequences on workers, and these flags put none there")
	case !offloads:
		p.Drafters &^= step.Self
	}
	err := errors.Join(
		c.check(p.Drafters, c.Model),
		within("prompt_lookup_min", c.LookupMin, 1, maxLookup), within("prompt_lookup_max", c.LookupMax, max(1, p.LookupMin), maxLookup),
		within("resident_tokens", c.ResidentTokens, step.MinResidentPages*step.PageTokens, maxTokens))
	return p, err
}
