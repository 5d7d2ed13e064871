package device

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
)

const (
	maxBatch      = 1 << 10
	maxContext    = 1 << 20
	maxSteps      = 1 << 12
	maxPrefill    = 1 << 16 // the most rows that an engine takes in a step
	maxMatMulSize = 1 << 15
	maxCopyBytes  = 16 << 30
	matMulTile    = 64 // devices pad to it, and would then do more than is counted

	defaultTopP = 0.9 // as in the generation_config.json of Llama 3

	chunkRows = 2048 // a decoding sequence's prompt needs no larger step
)

// Config configures `nearkv bench device`. Zero values are defaults that suit the hardware.
type Config struct {
	Model        string // a built-in shape, a Hugging Face id or a folder
	Device       string // auto, cpu or cuda
	DType        string // auto, float32, float16 or bfloat16
	EnforceEager bool
	KVCacheDType string
	OffloadRatio float64 // above 0, child workers hold this share of the KV
	TopP         float64
	DraftTokens  int      // above 0, each decoding sequence verifies so many in every step
	Command      []string // the nearkv program, for child workers

	// These are the engine's flags, but no expert goes to the host unless they say so.
	CPUMoE        bool
	NCPUMoE       int
	StreamExperts string

	BatchSizes    []int
	Context       int // tokens in each decoding sequence's prompt
	DecodeSteps   int // timed at each batch size
	PrefillTokens int

	CopyBytes    int64 // in each of the copy's two buffers
	MatMulSize   int   // the side of the square matrices
	CeilingsOnly bool
}

// hostLayers returns the most layers whose experts are on the host.
func (c Config) hostLayers() int {
	if c.CPUMoE {
		return checkpoint.MaxLayers
	}
	return c.NCPUMoE
}

// defaults are sizes at which a run takes well under a minute. Model is the largest shape to try.
var defaults = map[hardware]Config{
	onGPU:     {Model: targetShape, Context: 1024, DecodeSteps: 24, PrefillTokens: targetPrefillTokens, CopyBytes: 1 << 30, MatMulSize: 8192},
	onCPU:     {Model: "smollm2-135m", Context: 128, DecodeSteps: 24, PrefillTokens: 512, CopyBytes: 1 << 30, MatMulSize: 1024},
	onStandIn: {Model: "tiny", Context: 16, DecodeSteps: 3, PrefillTokens: 64, CopyBytes: 1 << 20, MatMulSize: 128},
}

// dtypes has the names that `nearkv serve` takes.
var dtypes = map[string]step.DType{
	"float32": step.Float32, "float": step.Float32, "float16": step.Float16, "half": step.Float16, "bfloat16": step.BFloat16,
}

// within accepts zero too, which stands for the default.
func within(flag string, value, most int) error {
	if value < 0 || value > most {
		return fmt.Errorf("%s %d is out of range: use 1 to %d", flag, value, most)
	}
	return nil
}

func check(cfg Config) error {
	errs := []error{
		within("--context", cfg.Context, maxContext), within("--decode-steps", cfg.DecodeSteps, maxSteps),
		within("--draft-tokens", cfg.DraftTokens, step.MaxDraft),
		within("--prefill-tokens", cfg.PrefillTokens, maxPrefill), within("--n-cpu-moe", cfg.NCPUMoE, checkpoint.MaxLayers),
	}
	if cfg.CPUMoE && cfg.NCPUMoE != 0 {
		errs = append(errs, errors.New("--cpu-moe and --n-cpu-moe both say which experts are on the host: drop one of them"))
	}
	if cfg.hostLayers() > 0 && (cfg.CeilingsOnly || isOpen(cfg.Model)) {
		errs = append(errs, errors.New("--cpu-moe and --n-cpu-moe need a MODEL with experts, and no --ceilings-only"))
	}
	if n := cfg.MatMulSize; n < 0 || n > maxMatMulSize || n%matMulTile != 0 {
		errs = append(errs, fmt.Errorf("--matmul-size %d: use a multiple of %d, up to %d", n, matMulTile, maxMatMulSize))
	}
	if n := cfg.CopyBytes; n != 0 && (n < copyRowBytes || n > maxCopyBytes) {
		errs = append(errs, fmt.Errorf("--copy-memory is out of range: use %s to %s", host.FormatBytes(copyRowBytes), host.FormatBytes(maxCopyBytes)))
	}
	if b := cfg.BatchSizes; len(b) > 0 && (slices.Min(b) < 1 || slices.Max(b) > maxBatch) {
		errs = append(errs, fmt.Errorf("--batch-sizes is %v: use values from 1 to %d", b, maxBatch))
	}
	if _, ok := dtypes[cfg.DType]; !ok && cfg.DType != "" && cfg.DType != "auto" {
		errs = append(errs, fmt.Errorf("--dtype %q is not available: use one of auto, float32, float16, bfloat16", cfg.DType))
	}
	if _, err := step.ParseKVFormat(cfg.KVCacheDType); err != nil {
		errs = append(errs, err)
	}
	if !(cfg.OffloadRatio >= 0 && cfg.OffloadRatio <= 1) {
		errs = append(errs, fmt.Errorf("--offload-ratio %v: use a number from 0 to 1", cfg.OffloadRatio))
	}
	if !(cfg.TopP >= 0 && cfg.TopP <= 1) {
		errs = append(errs, fmt.Errorf("--top-p %v: use a number above 0 and at most 1", cfg.TopP))
	}
	if cfg.DraftTokens > 0 && (cfg.CeilingsOnly || cfg.Context > 0 && cfg.Context < repeatedTail) {
		errs = append(errs, fmt.Errorf("--draft-tokens needs a --context of at least %d, and no --ceilings-only", repeatedTail))
	}
	sized := len(cfg.BatchSizes) > 0 || cfg.Context != 0 || cfg.DecodeSteps != 0 || cfg.PrefillTokens != 0
	if cfg.CeilingsOnly && (sized || cfg.EnforceEager || cfg.KVCacheDType != "" || cfg.OffloadRatio != 0 || cfg.TopP != 0) {
		errs = append(errs, errors.New("--ceilings-only runs no model: drop --batch-sizes, --context, --decode-steps, --prefill-tokens, "+
			"--kv-cache-dtype, --offload-ratio, --top-p and --enforce-eager"))
	}
	return errors.Join(errs...)
}

// settings is a checked configuration with every size filled in.
type settings struct{ Config }

func withDefaults(cfg Config, on hardware) settings {
	d := defaults[on]
	if len(cfg.BatchSizes) == 0 {
		cfg.BatchSizes = []int{1, 2, 4, 8, 16, 32}
	}
	cfg.Context, cfg.DecodeSteps = cmp.Or(cfg.Context, d.Context), cmp.Or(cfg.DecodeSteps, d.DecodeSteps)
	cfg.PrefillTokens = cmp.Or(cfg.PrefillTokens, d.PrefillTokens)
	cfg.CopyBytes, cfg.MatMulSize = cmp.Or(cfg.CopyBytes, d.CopyBytes), cmp.Or(cfg.MatMulSize, d.MatMulSize)
	cfg.TopP = cmp.Or(cfg.TopP, defaultTopP)
	return settings{cfg}
}

func (s settings) sequences() int { return slices.Max(s.BatchSizes) }

// decodeRows returns those of the largest batch, with its drafts.
func (s settings) decodeRows() int { return s.sequences() * (1 + s.DraftTokens) }

// speculation returns the engine's --speculative-config.
func (s settings) speculation() string {
	if s.DraftTokens == 0 {
		return "none"
	}
	return fmt.Sprintf(`{"method": "ngram", "num_speculative_tokens": %d, "fixed_length": true}`, s.DraftTokens)
}

// rows returns the most rows in a step: the whole prefill, and room for prompts beside a decoding batch.
func (s settings) rows() int {
	return max(s.PrefillTokens, min(s.Context, chunkRows), 2*s.decodeRows())
}

// decodeTokens returns the length that a decoding sequence may reach. The first
// of a batch already decodes while the others prefill.
func (s settings) decodeTokens() int {
	lead := s.sequences()*s.Context/(s.rows()-s.decodeRows()) + 1
	return s.Context + (lead+spareSteps+warmSteps+s.DecodeSteps)*(1+s.DraftTokens)
}

func (s settings) longest() int { return max(s.decodeTokens(), s.PrefillTokens+1) }

// kvTokens returns a pool in which nothing is preempted.
func (s settings) kvTokens() int {
	spare := min(1, s.DraftTokens) // a draft leaves each sequence a page to grow into
	return step.PageTokens * max(s.sequences()*(step.PagesFor(s.decodeTokens())+spare), step.PagesFor(s.longest()))
}

func (s settings) needs() needs {
	return needs{
		dtype: s.DType, longest: s.longest(), kvTokens: s.kvTokens(), rows: s.rows(), sequences: s.decodeRows(), hostLayers: s.hostLayers(),
		advice: "lower --batch-sizes, --context or --prefill-tokens",
	}
}
