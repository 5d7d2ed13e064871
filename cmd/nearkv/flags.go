package main

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/nearkv/nearkv/cmd/nearkv/vllm"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/scheduler"
)

// size is a flag that takes a number of bytes, such as 512MiB.
type size struct{ bytes *int64 }

func (size) Type() string { return "size" }

func (s size) String() string {
	if *s.bytes == 0 {
		return ""
	}
	return host.FormatBytes(*s.bytes)
}

func (s size) Set(text string) error {
	// The library drops commas, which would read "1,5GiB" as 15 GiB.
	bytes, err := humanize.ParseBytes(text)
	if err != nil || bytes == 0 || bytes > math.MaxInt64 || strings.Contains(text, ",") {
		return errors.New("want a size above 0, such as 512MiB or 1.5GiB")
	}
	*s.bytes = int64(bytes)
	return nil
}

// tokenCount is a flag that takes a number as vLLM writes it, such as 8K.
type tokenCount struct {
	count     *int
	takesAuto bool // auto and -1 ask for the default
}

func (tokenCount) Type() string   { return "tokens" }
func (tokenCount) String() string { return "" }

func (t tokenCount) Set(text string) error {
	if t.takesAuto && (text == "-1" || strings.EqualFold(text, "auto")) {
		*t.count = 0
		return nil
	}
	count, err := vllm.ParseCount(text)
	if err != nil {
		return err
	} else if count < 1 {
		return errors.New("it must be above 0; leave it out for the default")
	}
	*t.count = count
	return nil
}

func modelArgument(cmd *cobra.Command, args []string) error {
	if len(args) != 1 {
		return fmt.Errorf("`%s` takes one MODEL, a Hugging Face id, a folder or a GGUF file, and got %q", cmd.CommandPath(), args)
	}
	return nil
}

func engineFlags(f *pflag.FlagSet, c *scheduler.Config) {
	f.SortFlags = false
	f.StringVar(&c.OffloadRatio, "offload-ratio", "auto", "share of decode attention to run on workers, 0 to 1; auto leaves it to --strategy")
	f.StringVar(&c.Strategy, "strategy", "auto", "auto (whatever is predicted fastest), gpu-only, serial, symmetric, asymmetric, delayed or stream")
	f.StringVar(&c.TPOTSLO, "tpot-slo", "", "longest `time` between tokens that auto aims for, such as 50ms, or none (default: 3x a gpu-only step)")
	f.StringVar(&c.SpeculativeConfig, "speculative-config", "auto", "exact speculation: auto (wherever it is predicted to pay), none, or `JSON` such as {\"method\": \"ngram\"}")
	f.IntVar(&c.DelayDepth, "delay-depth", 0, "passes that a delayed row may spend at one layer before the device waits (default 1)")
	f.StringVar(&c.TraceOut, "trace-out", "", "write a timeline of every step to this `file`, for Perfetto; if it holds an earlier one, to the next free name")
	f.StringVar(&c.Workers, "workers", "auto", "auto (a child process for each NUMA node, or each socket from 8 nodes on), none, a number of children, or ADDR,ADDR,..., where a host name stands for all its addresses")
	f.Var(size{&c.KVMemory}, "kv-memory", "KV memory of each child worker (default: up to half of the available memory, shared)")
	f.DurationVar(&c.WorkerTimeout, "worker-timeout", 0, "give up on a worker that takes longer over one layer (default 1m)")
	f.DurationVar(&c.WorkerSilenceTimeout, "worker-silence-timeout", 0, "give up on a worker that is frozen or cut off for so long (default 3s)")
	f.DurationVar(&c.WorkerWait, "worker-wait", 0, "wait so long for a worker at each address at start-up, and for a lost one that requests need (default: try once, and a minute)")
	credentialFlags(f, &c.TokenFile, &c.MTLSCert, &c.MTLSKey, &c.MTLSCA)
	f.StringVar(&c.Device, "device", "auto", "what runs the dense layers: auto (a GPU if there is one), cpu or cuda")
	f.StringVar(&c.DeviceCPUs, "device-cpus", "", "pin the CPU device to a `list` such as 0-3 (default: a thread for each core, unpinned)")
	f.IntVar(&c.DeviceKVTokens, "device-kv-tokens", 0, "the device's KV pool, in whole pages of 32 tokens (default: see --gpu-memory-utilization; on the CPU, up to a quarter of the available memory)")
	f.Float64Var(&c.GPUMemoryUtilization, "gpu-memory-utilization", 0, "size the KV pool so that this share of the GPU's memory is in use (default 0.9)")
	expertFlags(f, &c.CPUMoE, &c.NCPUMoE, &c.StreamExperts)
	f.BoolVar(&c.EnforceEager, "enforce-eager", false, "do not use CUDA graphs")
	f.Var(tokenCount{&c.MaxModelLen, true}, "max-model-len", "most tokens in a request, output included; 8k is 8,000 and 8K is 8,192 (default auto: the model's, if the KV pools hold it)")
	f.IntVar(&c.MaxNumSeqs, "max-num-seqs", 0, "most requests running at once (default 256)")
	f.IntVar(&c.MaxNumQueuedReqs, "max-num-queued-reqs", 0, "most requests running or waiting; more are refused, over HTTP with a 429 (default: 16384 more than --max-num-seqs)")
	f.Var(tokenCount{&c.MaxNumBatchedTokens, false}, "max-num-batched-tokens", "most tokens in one step; longer prompts run in chunks (default 2048 on a GPU, 512 on the CPU)")
	f.BoolFunc("enable-prefix-caching", "keep KV after a request, for later ones that start the same way (the default)", func(text string) error {
		enable, err := strconv.ParseBool(text)
		c.NoEnablePrefixCaching = !enable
		return err
	})
	f.BoolVar(&c.NoEnablePrefixCaching, "no-enable-prefix-caching", false, "compute every prompt from its start")
	f.StringVar(&c.DType, "dtype", "auto", "format of the weights, to which operands may be rounded too: auto (the checkpoint's, if the device has it), float32, float16 or bfloat16")
	f.StringVar(&c.KVCacheDType, "kv-cache-dtype", "auto", "format of KV: auto (float16) or float16; or, lossy, fp8 (fp8_e4m3) or fp8_e5m2, which hold 2x the tokens everywhere, or int8, which holds about 1.9x on workers only")
	f.Var(tokenCount{&c.SparseAttentionTokens, false}, "sparse-attention-tokens", "lossy: a generated token reads only so many of its KV tokens on workers, such as 4096: the first, the latest, and those that seem to matter (default: all)")
	f.StringVar(&c.LoadFormat, "load-format", "auto", "auto, safetensors, gguf, or dummy (seeded random weights, from config.json alone)")
	f.StringVarP(&c.Quantization, "quantization", "q", "", "the `method` that the checkpoint must be quantised with, such as awq or gptq; or, lossy, fp8 to quantise a 16-bit one at load (default: the checkpoint's)")
	f.StringVar(&c.Revision, "revision", "", "branch, tag or commit of a Hugging Face model (default main)")
	f.StringVar(&c.DownloadDir, "download-dir", "", "the `folder` that caches downloads (default: Hugging Face's)")
	f.StringVar(&c.HFToken, "hf-token", "", "the Hugging Face `token` (default: $HF_TOKEN, which ps does not show, or the saved one)")
}

func expertFlags(f *pflag.FlagSet, all *bool, layers, stream *string) {
	f.BoolVar(all, "cpu-moe", false, "keep all experts on the host, and run them on its cores")
	f.StringVar(layers, "n-cpu-moe", "auto", "the same for the first `N` layers; auto is as many as the GPU has no room for")
	f.StringVar(stream, "stream-experts", "auto", "in steps of at least so many `tokens`, copy those experts to the GPU instead, which doubles their memory on the host; auto measures where that pays, and none turns it off")
}

// aboveZero refuses a zero for some flags. In a configuration it means the default, which is not what a user who types it wants.
func aboveZero(cmd *cobra.Command, names ...string) (err error) {
	for _, name := range names {
		if flag := cmd.Flags().Lookup(name); flag.Changed && flag.Value.String() == flag.DefValue {
			err = errors.Join(err, fmt.Errorf("--%s must be above 0; leave it out for the default", name))
		}
	}
	return err
}

// completeEngine adds to what engineFlags has read. Child workers are this program.
func completeEngine(cmd *cobra.Command, config *scheduler.Config, model string, log *zap.Logger) error {
	self, err := os.Executable()
	config.Model, config.Command, config.Log, config.Progress = model, []string{self}, log, cmd.ErrOrStderr()
	return cmp.Or(err, aboveZero(cmd, "device-kv-tokens", "gpu-memory-utilization", "max-num-seqs", "max-num-queued-reqs",
		"worker-timeout", "worker-silence-timeout", "delay-depth"))
}

// withEngine runs use with an engine.
func withEngine(cmd *cobra.Command, config scheduler.Config, model string, log *zap.Logger, use func(*scheduler.Engine) error) error {
	if err := completeEngine(cmd, &config, model, log); err != nil {
		return err
	}
	engine, err := scheduler.NewEngine(cmd.Context(), config)
	if err != nil {
		return err
	}
	return errors.Join(use(engine), engine.Close())
}
