package checkpoint

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/tokenizer"
)

// Limits on a configuration, each several times that of the largest published
// model of these families. They keep a mistyped size from exhausting memory.
const (
	MaxLayers    = 1 << 10
	MaxHeads     = 1 << 10
	MaxHeadDim   = 1 << 10
	MaxHidden    = 1 << 16
	MaxFFN       = 1 << 18
	MaxExperts   = gguf.MaxExperts
	MaxVocab     = 1 << 22
	MaxPositions = 1 << 26
)

// Config is what the engine must know of a model of any family.
type Config struct {
	Architecture string // the transformers class, such as "LlamaForCausalLM"

	Layers, Hidden, Heads, KVHeads, HeadDim, FFN, Vocab int
	// MaxPositions is the longest context, including what RoPE scaling adds.
	MaxPositions int
	// DefaultContext is the context to serve unless the user asks for another. It is at most MaxPositions.
	DefaultContext int

	NormEps float32

	Experts     Experts
	Multipliers Multipliers
	LogitCap    float32 // unless it is 0, a logit is replaced by LogitCap * tanh(logit / LogitCap)

	// Attention says how each layer that has KV attends. The engine forms cache groups from it.
	Attention []Attention
	// Readers is how many of those layers, the last, attend to the KV of an earlier one, as step.NewLayoutWithReaders says.
	Readers int
	// LayerInput is the width of what each layer takes from a row's token, beside the residual stream, or 0.
	LayerInput int
	// Delta describes the other layers, if there are any.
	Delta step.DeltaShape
	// MTPLayers is those of the head for multi-token prediction, which the weights may lack. It is loaded only with LoadsMTP.
	MTPLayers int
	LoadsMTP  bool

	Tied bool // the embedding is also the head, unless the weights hold another

	Quantisation Quantisation

	DType step.DType   // as the configuration declares, float32 if it does not
	EOS   []step.Token // from config.json, generation_config.json and the tokenizer's eos_token, ascending, all below Vocab
}

// Experts describes the layers that have experts in place of one MLP. The zero value says that none has.
type Experts struct {
	Count, Chosen int // in a layer, and for a token
	FFN           int // of each
	// Renormalised says that the weights of a token's experts are scaled to a sum of 1.
	Renormalised bool
	Clamp        step.Clamp
	// GeGLU says that they have that activation, and each a scale of its own, as Gemma 4's do.
	GeGLU bool
}

// Multipliers scale a network's activations, as Granite's do. A zero stands for 1.
type Multipliers struct {
	Embedding    float32
	Residual     float32 // of all that a layer adds to the residual stream
	LogitDivisor float32
}

// OrOne returns the multipliers with 1 for each zero.
func (m Multipliers) OrOne() Multipliers {
	return Multipliers{cmp.Or(m.Embedding, 1), cmp.Or(m.Residual, 1), cmp.Or(m.LogitDivisor, 1)}
}

// StreamEps returns the norms' epsilon on a device. That keeps the residual stream divided by Multipliers.Residual,
// so that layers add to it without a factor, and an RMS norm undoes the division if epsilon is divided as a square is.
func (c *Config) StreamEps() float32 {
	residual := c.Multipliers.OrOne().Residual
	return c.NormEps / (residual * residual)
}

// Attention is how one layer attends.
type Attention struct {
	step.Shape
	Rope *step.Rope // nil with learned positions
}

// SetAttention gives every layer the model's heads and one rotary embedding, and each a window of its own: 0 for none.
func (c *Config) SetAttention(rope *step.Rope, windows []int) {
	c.Attention = nil
	for _, window := range windows {
		c.Attention = append(c.Attention, Attention{step.Shape{Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, Window: window}, rope})
	}
}

// Sizes describes all that a step's work depends on.
func (c *Config) Sizes() string {
	sizes := fmt.Sprintf("%d layers of %d/%d, %d/%d heads of %d, vocabulary %d", c.Layers, c.Hidden, c.FFN, c.Heads, c.KVHeads, c.HeadDim, c.Vocab)
	if last := c.Attention[len(c.Attention)-1]; last.KVHeads != c.KVHeads || last.HeadDim != c.HeadDim {
		sizes += fmt.Sprintf(", or %d/%d heads of %d", last.Heads, last.KVHeads, last.HeadDim)
	}
	if d := c.Delta; d.Layers > 0 {
		sizes += fmt.Sprintf(", %d layers recurrent with %d/%d heads of %d by %d", d.Layers, d.Heads, d.KeyHeads, d.KeyDim, d.ValueDim)
	}
	if c.Readers > 0 || c.LayerInput > 0 {
		sizes += fmt.Sprintf(", %d layers without KV, inputs of %d to each", c.Readers, c.LayerInput)
	}
	if e := c.Experts; e.Count > 0 {
		sizes += fmt.Sprintf(", %d/%d experts of %d", e.Chosen, e.Count, e.FFN)
	}
	return sizes
}

// ReadConfig reads a folder's config.json, and the EOS tokens that its other files name.
// It leaves to readFamily the keys that differ between families. The EOS that
// readFamily sets is a default, for a model whose files name none. In place of a folder, it takes a GGUF file.
func ReadConfig(dir string, readFamily func(*Options, *Config)) (*Config, error) {
	if gguf.Is(dir) {
		return readGGUFConfig(dir, readFamily)
	}
	path := filepath.Join(dir, "config.json")
	var o Options
	if err := ReadJSON(path, &o.values); errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: give the folder of a model in Hugging Face format", err)
	} else if err != nil {
		return nil, err
	}
	c, wrapped := &Config{}, o.Has("text_config")
	readFamily(&o, c)
	o.Require("is_causal", true)
	for _, key := range []string{"per_layer_config", "attention_chunk_size", "transformers_weights"} {
		if o.Has(key) && o.show(key) != "{}" {
			o.Fail("%s is not supported: use a model without it", key)
		}
	}
	c.DType = readDType(&o)
	eos := readEOS(&o)
	if o.err != nil {
		return nil, fmt.Errorf("%s: %w", path, o.err)
	}
	quantisation, err := readQuantisation(dir, &o, c.DType)
	if err != nil {
		return nil, err
	}
	c.Quantisation = quantisation
	c.Quantisation.wrapped = wrapped

	generation, path, err := readGeneration(dir)
	if err != nil {
		return nil, err
	}
	eos = append(eos, readEOS(generation)...)
	if generation.err != nil {
		return nil, fmt.Errorf("%s: %w", path, generation.err)
	}
	if len(eos) > 0 || o.Present("eos_token_id") {
		c.EOS = eos
	}
	// Many chat models name the token that ends a turn only in the tokenizer's files.
	named, err := tokenizer.EOS(dir)
	if err != nil {
		return nil, err
	}
	c.EOS = append(c.EOS, named...)
	c.settleEOS()
	return c, nil
}

// settleEOS sorts the ids, and drops those outside the vocabulary: they can never be sampled, so they end nothing.
func (c *Config) settleEOS() {
	c.EOS = slices.DeleteFunc(c.EOS, func(id step.Token) bool { return id < 0 || int(id) >= c.Vocab })
	slices.Sort(c.EOS)
	c.EOS = slices.Compact(c.EOS)
}

func readDType(o *Options) step.DType {
	switch name := o.Text("dtype", o.Text("torch_dtype", "float32")); name {
	case "bfloat16":
		return step.BFloat16
	case "float16", "half":
		return step.Float16
	case "float32", "float":
	default:
		o.Fail("dtype %q is not supported: use a checkpoint in bfloat16, float16 or float32", name)
	}
	return step.Float32
}

func readEOS(o *Options) []step.Token {
	const key, kind = "eos_token_id", "a token id or a list of them"
	if o.Has(key) && o.values[key][0] != '[' {
		return []step.Token{get[step.Token](o, key, 0, kind)}
	}
	return get[[]step.Token](o, key, nil, kind)
}
