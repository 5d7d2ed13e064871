package checkpoint

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"math"
	"path/filepath"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/gguf"
)

// Sampling is how a model's authors would have it sampled.
type Sampling struct {
	Temperature, TopP, MinP                              float64
	RepetitionPenalty, PresencePenalty, FrequencyPenalty float64
	TopK, MaxNewTokens                                   int  // 0 sets no limit
	KeepSpecial                                          bool // special tokens are part of the text

	Suppressed []step.Token // they are never drawn

	Unapplied string // the keys, if any, with which transformers would generate otherwise
}

// NeutralSampling draws from the model's own distribution.
var NeutralSampling = Sampling{Temperature: 1, TopP: 1, RepetitionPenalty: 1}

const suppressKey = "suppress_tokens"

// samplingKeys are those of generation_config.json that Sampling holds. vLLM takes all but the last.
var samplingKeys = []string{
	"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "max_new_tokens", "skip_special_tokens",
	suppressKey,
}

// unappliedKeys are the other keys that steer transformers, each with the value that changes nothing.
var unappliedKeys = map[string]string{
	"do_sample": "true", "num_beams": "1", "penalty_alpha": "0", "typical_p": "1", "epsilon_cutoff": "0", "eta_cutoff": "0",
	"no_repeat_ngram_size": "0", "min_length": "0", "min_new_tokens": "0", "stop_strings": "[]", "bad_words_ids": "[]",
	"begin_suppress_tokens": "[]", "sequence_bias": "[]", "forced_bos_token_id": "null", "forced_eos_token_id": "null",
	"mirostat": "0", "xtc_probability": "0", "penalty_last_n": "-1", // llama.cpp's, in a GGUF file
}

// SamplingOverride holds keys that replace those of a generation_config.json. Null makes a key neutral.
type SamplingOverride map[string]json.RawMessage

// ParseSamplingOverride reads a JSON object, and refuses any key that would have no effect.
func ParseSamplingOverride(text string) (SamplingOverride, error) {
	var override SamplingOverride
	if json.Unmarshal([]byte(text), &override) != nil {
		return nil, fmt.Errorf(`%.80q is not a JSON object, such as {"temperature": 0.6}`, text)
	}
	for _, key := range slices.Sorted(maps.Keys(override)) {
		if !slices.Contains(samplingKeys, key) {
			return nil, fmt.Errorf("%.80q is not a default that can be set: use %s", key, strings.Join(samplingKeys, ", "))
		}
	}
	_, err := override.Sampling()
	return override, err
}

// Sampling returns the override by itself. What it leaves out is neutral.
func (o SamplingOverride) Sampling() (Sampling, error) { return parseSampling(&Options{values: o}) }

// ReadSampling reads a folder's generation_config.json, and over it an override, which may be nil. What both leave out is neutral.
func ReadSampling(dir string, override SamplingOverride) (Sampling, error) {
	file, path, err := readGeneration(dir)
	if err != nil {
		return Sampling{}, err
	}
	values := map[string]json.RawMessage{}
	maps.Copy(values, file.values)
	maps.Copy(values, override)
	s, err := parseSampling(&Options{values: values})
	if err != nil {
		return Sampling{}, fmt.Errorf("%s: %w", path, err)
	}
	return s, nil
}

// OnlySuppressed returns an override that has a model's suppress_tokens, and none of its other defaults.
func OnlySuppressed(dir string) (SamplingOverride, error) {
	file, path, err := readGeneration(dir)
	if err != nil || !file.Has(suppressKey) {
		return nil, err
	}
	override := SamplingOverride{suppressKey: file.values[suppressKey]}
	if _, err := override.Sampling(); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return override, nil
}

func parseSampling(o *Options) (Sampling, error) {
	within := func(key string, fallback, least, most float64) float64 {
		v := get(o, key, fallback, "a number")
		if v < least || v > most {
			o.Fail("%s is %v, but must be from %v to %v", key, v, least, most)
		}
		return v
	}
	count := func(key string, least float64) int {
		v := within(key, 0, least, math.MaxInt32)
		if v != math.Trunc(v) {
			o.Fail("%s is %v, but must be a whole number", key, v)
		}
		return int(max(0, v))
	}
	s := Sampling{
		Temperature:       within("temperature", 1, 0, 1e6),
		TopP:              within("top_p", 1, 0, 1),
		MinP:              within("min_p", 0, 0, 1),
		RepetitionPenalty: within("repetition_penalty", 1, 1e-6, 1e6),
		PresencePenalty:   within("presence_penalty", 0, -2, 2),
		FrequencyPenalty:  within("frequency_penalty", 0, -2, 2),
		TopK:              count("top_k", -1),
		MaxNewTokens:      count("max_new_tokens", 0),
		KeepSpecial:       !o.Flag("skip_special_tokens", true),
		Suppressed:        get[[]step.Token](o, suppressKey, nil, "a list of token ids"),
	}
	var unapplied []string
	for _, key := range slices.Sorted(maps.Keys(unappliedKeys)) {
		if o.Has(key) && strings.TrimSuffix(o.show(key), ".0") != unappliedKeys[key] {
			unapplied = append(unapplied, key)
		}
	}
	s.Unapplied = strings.Join(unapplied, ", ")
	return s, o.err
}

// readGeneration reads a missing file as an empty one.
func readGeneration(dir string) (o *Options, path string, err error) {
	if gguf.Is(dir) {
		o, err = readGGUFGeneration(dir)
		return o, dir, err
	}
	o = new(Options)
	path = filepath.Join(dir, "generation_config.json")
	err = ReadJSON(path, &o.values)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return o, path, err
}
