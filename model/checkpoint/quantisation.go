package checkpoint

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/model/wrapper"
)

// Method is a convention for storing quantised weights in safetensors, by its quant_method.
type Method string

// The methods.
const (
	Unquantised       Method = ""
	FP8               Method = "fp8"
	FBGEMM            Method = "fbgemm_fp8"
	CompressedTensors Method = "compressed-tensors"
	ModelOpt          Method = "modelopt"
	AWQ               Method = "awq"
	GPTQ              Method = "gptq"
	MXFP4             Method = "mxfp4"       // gpt-oss's, for the experts alone
	GGUF              Method = "gguf"        // not safetensors: each tensor has a type of its own
	FP8AtLoad         Method = "fp8 at load" // the checkpoint is not quantised, but --quantization asks for it
)

// Quantisation is what a checkpoint's configuration says of its matrices. The zero value quantises none.
type Quantisation struct {
	Method Method
	// Activations names the formats, such as "int8", to which the checkpoint would have activations rounded.
	Activations []string
	// ZeroPointsLessOne is set for GPTQ's first version, which stores them so.
	ZeroPointsLessOne bool

	rules   []rule // the first that matches a module decides
	wrapped bool   // the rules may have a wrapper's names for modules
}

// Scheme is how one matrix is quantised.
type Scheme struct {
	// Encoding has the type of scales that the method usually stores. A file may have another.
	Encoding quant.Encoding
	// BlockRows is the outputs that share their scales, or 0 for all of them.
	BlockRows int
}

type rule struct {
	matches func(module string) bool
	scheme  *Scheme // nil leaves the module unquantised
}

// Scheme says whether and how a matrix, such as "model.layers.0.mlp.up_proj.weight", is quantised.
func (q *Quantisation) Scheme(tensor string) (Scheme, bool) {
	names := []string{strings.TrimSuffix(tensor, ".weight")}
	if q.wrapped {
		names = wrapper.Names(names[0])
	}
	i := slices.IndexFunc(q.rules, func(r rule) bool { return slices.ContainsFunc(names, r.matches) })
	if i < 0 || q.rules[i].scheme == nil {
		return Scheme{}, false
	}
	return *q.rules[i].scheme, true
}

func (q *Quantisation) add(matches func(string) bool, scheme *Scheme) {
	q.rules = append(q.rules, rule{matches, scheme})
}

func (q *Quantisation) roundsActivations(format string) {
	if !slices.Contains(q.Activations, format) {
		q.Activations = append(q.Activations, format)
	}
}

// A matrix is a projection in a numbered layer, the head, Gemma 4's projection of per-layer inputs, or else an embedding.
var inLayer = regexp.MustCompile(`\.\d+\.`).MatchString

func isHead(module string) bool { return strings.HasSuffix(module, "lm_head") }
func isLinear(module string) bool {
	return inLayer(module) || isHead(module) || strings.HasSuffix(module, "per_layer_model_projection")
}
func isEmbedding(module string) bool { return !isLinear(module) }

// flagMethods has the methods with which each of vLLM's values of --quantization agrees. Many only choose vLLM's kernels.
var flagMethods = map[string][]Method{
	"awq": {AWQ}, "awq_marlin": {AWQ}, "auto_awq": {AWQ},
	"gptq": {GPTQ}, "gptq_marlin": {GPTQ}, "auto_gptq": {GPTQ}, "marlin": {GPTQ}, "moe_wna16": {AWQ, GPTQ},
	"compressed-tensors": {CompressedTensors}, "compressed_tensors": {CompressedTensors}, "fbgemm_fp8": {FBGEMM},
	"modelopt": {ModelOpt}, "modelopt_fp4": {ModelOpt}, "modelopt_mxfp8": {ModelOpt}, "modelopt_mixed": {ModelOpt},
	"fp8": {FP8, FP8AtLoad}, "fp8_per_tensor": {FP8AtLoad}, "gguf": {GGUF}, "mxfp4": {MXFP4}, "mxfp8": nil,
}

// flagEncodings has the values of --quantization that also agree with any method, if all its encodings pass a test.
var flagEncodings = map[string]func(quant.Encoding) bool{
	"fp8":   func(e quant.Encoding) bool { return e.Values == quant.Float8 },
	"mxfp4": func(e quant.Encoding) bool { return e == quant.MXFP4 },
	"mxfp8": func(e quant.Encoding) bool { return e == mxfp8.Encoding },
}

// noFlag is true of what vLLM takes for the default.
func noFlag(flag string) bool { return flag == "" || flag == "none" || flag == "auto" }

// CheckQuantisationFlag refuses a value of --quantization that agrees with no checkpoint.
func CheckQuantisationFlag(flag string) error {
	if _, known := flagMethods[strings.ToLower(flag)]; known || noFlag(strings.ToLower(flag)) {
		return nil
	}
	return fmt.Errorf("--quantization %s is not supported: leave it out, since a checkpoint names its own method, or use one of %s",
		flag, strings.Join(slices.Sorted(maps.Keys(flagMethods)), ", "))
}

// WithFlag returns the quantisation under a value of --quantization, or the reason that the two disagree.
func (q *Quantisation) WithFlag(flag string) (Quantisation, error) {
	if err := CheckQuantisationFlag(flag); err != nil {
		return Quantisation{}, err
	}
	flag = strings.ToLower(flag)
	switch methods := flagMethods[flag]; {
	case noFlag(flag), slices.Contains(methods, q.Method):
		return *q, nil
	case q.Method == GGUF:
		return Quantisation{}, fmt.Errorf("--quantization %s cannot apply to a GGUF file: leave the flag out", flag)
	case !q.quantisesWeights() && slices.Contains(methods, FP8AtLoad):
		return Quantisation{Method: FP8AtLoad, Activations: q.Activations, rules: []rule{{inLayer, &fp8ByTensor}}}, nil
	case !q.quantisesWeights():
		return Quantisation{}, fmt.Errorf("--quantization %s: the checkpoint's weights are not quantised, and only fp8 quantises at load: use that, or a checkpoint in %[1]s", flag)
	case flagEncodings[flag] != nil && q.allEncodings(flagEncodings[flag]):
		return *q, nil
	}
	return Quantisation{}, fmt.Errorf("--quantization %s disagrees with the checkpoint, which is quantised with %s: leave the flag out", flag, q.Method)
}

func (q *Quantisation) quantisesWeights() bool {
	return slices.ContainsFunc(q.rules, func(r rule) bool { return r.scheme != nil })
}

func (q *Quantisation) allEncodings(pass func(quant.Encoding) bool) bool {
	return !slices.ContainsFunc(q.rules, func(r rule) bool { return r.scheme != nil && !pass(r.scheme.Encoding) })
}
