package gguf

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Object is the content of one of a Hugging Face checkpoint's JSON files.
type Object map[string]any

// keyReader reads the keys that start with an architecture's name. It keeps the first error, and which keys it has read.
type keyReader struct {
	Metadata
	prefix string
	read   map[string]bool
	err    error
}

func (r *keyReader) fail(format string, args ...any) {
	if r.err == nil {
		r.err = fmt.Errorf(format, args...)
	}
}

// value returns nil for a key that is not there.
func (r *keyReader) value(key string) any {
	r.read[r.prefix+key] = true
	v, err := r.scalar(r.prefix + key)
	r.err = cmp.Or(r.err, err)
	return v
}

// size returns a positive number, or fallback.
func (r *keyReader) size(key string, fallback int) int {
	r.read[r.prefix+key] = true
	n, err := r.integer(r.prefix+key, fallback)
	r.err = cmp.Or(r.err, err)
	if n < 1 {
		r.fail("%s%s is %d, but must be positive: convert the model again", r.prefix, key, n)
	}
	return max(n, 1)
}

func (r *keyReader) experts() int {
	count := r.size("expert_count", 1)
	if count > MaxExperts {
		r.fail("%sexpert_count is %d, but must be at most %d: convert the model again", r.prefix, count, MaxExperts)
	}
	return count
}

// list returns the numbers or flags of a key that has one for each layer. It returns nil for a key that is not a list.
func (r *keyReader) list(key string, layers int) (numbers []float64) {
	v := r.Metadata[r.prefix+key]
	if !v.list {
		return nil
	}
	r.read[r.prefix+key] = true
	if v.kind == kindString || v.count != layers {
		r.fail("%s%s must have a number for each of the %d layers: convert the model again", r.prefix, key, layers)
		return nil
	}
	for i := range v.count {
		numbers = append(numbers, v.number(i))
	}
	return numbers
}

// require refuses any value but the one that is implemented.
func (r *keyReader) require(key string, want any) {
	if v := r.value(key); v != nil && v != want {
		r.fail("%s%s is %.80s, which is not supported: use a model with %v", r.prefix, key, fmt.Sprint(v), want)
	}
}

// copyTo gives an object those of the keys that are there, under other names.
func (r *keyReader) copyTo(o Object, names map[string]string) {
	for _, key := range slices.Sorted(maps.Keys(names)) {
		if v := r.value(key); v != nil {
			o[names[key]] = v
		}
	}
}

// ignore passes over the keys that start in one of these ways.
func (r *keyReader) ignore(starts ...string) {
	for key := range r.Metadata {
		if slices.ContainsFunc(starts, func(start string) bool { return strings.HasPrefix(key, r.prefix+start) }) {
			r.read[key] = true
		}
	}
}

// refuseUnread lets only 0 and false pass, with which converters say that a model lacks a feature, such as shared experts.
func (r *keyReader) refuseUnread() {
	for _, key := range slices.Sorted(maps.Keys(r.Metadata)) {
		if v, _ := r.scalar(key); strings.HasPrefix(key, r.prefix) && !r.read[key] && v != 0.0 && v != false {
			r.fail("the key %q is not supported: use a model without it", key)
		}
	}
}

// readConfig sets all of m.Config that does not depend on the tensors.
func (m *Model) readConfig(architecture string) error {
	r := &keyReader{Metadata: m.Metadata, prefix: architecture + ".", read: map[string]bool{}}
	for _, key := range slices.Sorted(maps.Keys(m.family.required)) {
		if !r.Has(r.prefix + key) {
			r.fail("the key %s%s is missing: convert the model again", r.prefix, key)
		}
	}
	for _, key := range slices.Sorted(maps.Keys(m.family.needs)) {
		r.require(key, m.family.needs[key])
	}
	m.Config = Object{"model_type": m.family.modelType}
	r.copyTo(m.Config, m.family.required)
	maps.Copy(m.Config, m.family.fixed)
	if m.family.required["expert_count"] != "" {
		m.experts = r.experts()
	}
	m.layers = r.size("block_count", 1)
	heads := r.size("attention.head_count", 1)
	m.headDim = r.size("embedding_length", 1) / heads
	if m.family.rotary {
		m.headDim = r.size("attention.key_length", m.headDim)
		m.Config["head_dim"] = m.headDim
		if !m.family.kvHeadsByLayer {
			m.Config["num_key_value_heads"] = r.size("attention.head_count_kv", heads)
		}
		m.Config["rope_parameters"] = r.readRope(m.family.smoothYarn)
	} else {
		r.require("attention.head_count_kv", float64(heads))
	}
	for _, key := range []string{"attention.key_length", "attention.value_length"} {
		r.require(key, float64(m.headDim))
	}
	if !m.family.partlyRotary {
		r.require("rope.dimension_count", float64(m.headDim))
	}
	if m.family.windowed != "" {
		if window := r.value("attention.sliding_window"); window != nil && window != 0.0 {
			m.Config["model_type"], m.Config["sliding_window"] = m.family.windowed, window
		}
	}
	if m.family.own != nil {
		m.family.own(r, m)
	}
	r.require("attention.causal", true)
	r.value("vocab_size") // The embedding has it too.
	r.refuseUnread()
	return r.err
}

// readRope returns rope_parameters. Llama 3's scaling is not among the keys: see RopeDivisors.
func (r *keyReader) readRope(smoothYarn bool) Object {
	rope := Object{}
	r.copyTo(rope, map[string]string{"rope.freq_base": "rope_theta"})
	kind, factor := r.value("rope.scaling.type"), cmp.Or(r.value("rope.scaling.factor"), r.value("rope.scale_linear"))
	original := r.value("rope.scaling.original_context_length")
	r.value("rope.scaling.finetuned") // It changes nothing.
	switch {
	case kind != nil && kind != "none" && kind != "linear" && kind != "yarn":
		r.fail("RoPE scaling %.80q is not supported: use a model with none, linear or yarn", fmt.Sprint(kind))
	case kind == "none" || factor == nil || factor == 0.0:
	case kind == "yarn":
		rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"] = kind, factor, original
		if smoothYarn {
			rope["truncate"] = false
		}
		r.copyTo(rope, map[string]string{
			"rope.scaling.yarn_beta_fast": "beta_fast", "rope.scaling.yarn_beta_slow": "beta_slow", "rope.scaling.yarn_truncate": "truncate",
		})
	default:
		rope["rope_type"], rope["factor"] = "linear", factor
	}
	return rope
}

// readLlama leaves out a key that llama.cpp does not read for this architecture. Devstral 2 123B's file has a 1 there, yet its attention has YaRN's usual factor.
func readLlama(r *keyReader, _ *Model) { r.ignore("rope.scaling.yarn_log_multiplier") }

// readMistral3 adds to YaRN's parameters.
func readMistral3(r *keyReader, m *Model) {
	rope := m.Config["rope_parameters"].(Object)
	r.copyTo(rope, map[string]string{"attention.temperature_scale": "llama_4_scaling_beta"})
	if all := r.value("rope.scaling.yarn_log_multiplier"); all != nil && rope["rope_type"] == "yarn" {
		rope["mscale"], rope["mscale_all_dim"] = 1, all
	}
}

// completeConfig adds what only the tensors show.
func (m *Model) completeConfig(stored map[string]*Tensor) error {
	embedding := stored["token_embd.weight"]
	if embedding == nil {
		return errors.New("the tensor token_embd.weight is missing: give the file of a whole language model")
	}
	// Scales are float16, so that is the 16-bit format that loses least of a quantised weight.
	m.Config["dtype"] = "float16"
	if first := cmp.Or(stored["blk.0.attn_output.weight"], stored["blk.0.ssm_out.weight"]); first != nil && !first.Type.Quantised() {
		m.Config["dtype"] = first.Type.DType.String()
	}
	m.Config["vocab_size"] = embedding.Shape[0]
	m.Config["tie_word_embeddings"] = stored["output.weight"] == nil
	m.Config["attention_bias"] = stored["blk.0.attn_output.bias"] != nil
	m.Config["mlp_bias"] = stored["blk.0.ffn_down.bias"] != nil
	m.Config["attention_k_eq_v"] = stored[fmt.Sprintf("blk.%d.attn_v.weight", m.globalLayer)] == nil
	if table := stored["per_layer_token_embd.weight"]; table != nil {
		m.Config["vocab_size_per_layer_input"] = table.Shape[0]
	}
	return nil
}

// Generation returns the sampling defaults, as generation_config.json would have them.
func (m Metadata) Generation() (Object, error) {
	r, o := &keyReader{Metadata: m, prefix: "general.sampling.", read: map[string]bool{}}, Object{}
	r.copyTo(o, map[string]string{
		"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p", "penalty_repeat": "repetition_penalty",
		"penalty_last_n": "penalty_last_n", "mirostat": "mirostat", "xtc_probability": "xtc_probability",
	})
	if suppressed := m[tokenizerKeys+"suppress_tokens"]; suppressed.list && suppressed.numeric() {
		ids := []float64{}
		for i := range suppressed.count {
			ids = append(ids, suppressed.number(i))
		}
		o["suppress_tokens"] = ids
	}
	return o, r.err
}

// JSON returns each key's value as JSON.
func (o Object) JSON() map[string]json.RawMessage {
	values := map[string]json.RawMessage{}
	for key, v := range o {
		values[key], _ = json.Marshal(v) // Its numbers are finite.
	}
	return values
}
