package main

import (
	"fmt"
	"strings"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/plan"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/scheduler"
)

var shapesHelp = "It may also be a built-in shape:\n" + shapes.Listed() +
	"\nA tag quantises a shape, as in llama-3-8b:Q4_K_M. The tags are:\n  " + strings.Join(shapes.Tags(), " ")

func planCommand() *cobra.Command {
	cfg := plan.Config{Load: load.DefaultConfig()}
	var asJSON bool
	var acceptance float64
	cmd := &cobra.Command{
		Use:   "plan MODEL (--gpu NAME | --calibration FILE)",
		Short: "Predict whether offload pays, and size a deployment, without weights or a GPU",
		Long: `Run a load through the real scheduler and controller in virtual time, under each strategy.
MODEL is any model that can be served, of which only config.json or a GGUF file's header is read.
` + shapesHelp + `
Every figure is a prediction.`,
		Example: "  nearkv plan llama-3-8b --gpu a10g --host-bandwidth 100 --random-input-len 1000 --random-output-len 300\n" +
			"  nearkv plan llama-3-8b:Q4_K_M --gpu t4\n" +
			"  nearkv plan llama-3-8b --gpu h100 --workers 2 --trace conversations.jsonl",
		Args: modelArgument,
		RunE: func(cmd *cobra.Command, args []string) error {
			cfg.Model = args[0]
			err := aboveZero(cmd, "workers", "host-bandwidth", "host-cores", "link-latency", "link-bandwidth",
				"device-kv-tokens", "gpu-memory-utilization", "max-num-seqs", "max-num-batched-tokens", "delay-depth")
			if err != nil {
				return err
			}
			if cmd.Flags().Changed("acceptance-rate") {
				cfg.AcceptanceRate = &acceptance
			}
			result, err := plan.Run(cmd.Context(), cfg, newLogger(zap.InfoLevel))
			return printResult(cmd, asJSON, result, err)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&cfg.GPU, "gpu", "", "t4, a10, a10g, l4, a100 or h100")
	f.StringVar(&cfg.Calibration, "calibration", "", "take the workers, and without --gpu the device too, from this `file` of \"nearkv bench calibrate\"")
	f.IntVar(&cfg.Workers, "workers", 0, "workers, each on a socket of its own (default 1)")
	f.Float64Var(&cfg.HostBandwidth, "host-bandwidth", 0, "`GB/s` at which each worker can read its memory, as \"nearkv doctor\" measures it (default 120)")
	f.IntVar(&cfg.HostCores, "host-cores", 0, "physical cores of each worker (default 32)")
	f.Var(size{&cfg.KVMemory}, "kv-memory", "KV memory of each worker (default 128GiB)")
	f.DurationVar(&cfg.LinkLatency, "link-latency", 0, "round trip to a worker, such as 200us (default: shared memory's)")
	f.Float64Var(&cfg.LinkBandwidth, "link-bandwidth", 0, "`GB/s` of the network to each worker, such as 12.5 for 100 Gbit/s (default: shared memory)")
	loadFlags(f, &cfg.Load)
	f.StringSliceVar(&cfg.Strategies, "strategy", nil, "predict only these `names`, beside gpu-only (default: all, and other ratios and sizes)")
	f.StringVar(&cfg.OffloadRatio, "offload-ratio", "auto", "share of decode attention on workers, as for serve")
	f.StringVar(&cfg.TPOTSLO, "tpot-slo", "", "the latency target of auto, as for serve")
	f.StringVarP(&cfg.Quantization, "quantization", "q", "", "fp8 to quantise a 16-bit model, as for serve")
	f.StringVar(&cfg.KVCacheDType, "kv-cache-dtype", "auto", "format of KV, as for serve")
	f.StringVar(&cfg.SpeculativeConfig, "speculative-config", "auto", "as for serve, with the method self, ngram or mtp; auto is self with an --acceptance-rate, and otherwise none")
	f.Float64Var(&acceptance, "acceptance-rate", 0, "predict speculation, and assume this `chance` for each token of a draft, given those before it (default: no speculation)")
	f.Var(tokenCount{&cfg.SparseAttentionTokens, false}, "sparse-attention-tokens", "lossy: tokens that a row reads on workers, as for serve")
	f.IntVar(&cfg.DelayDepth, "delay-depth", 0, "passes that a delayed row may spend at a layer, as for serve")
	f.IntVar(&cfg.DeviceKVTokens, "device-kv-tokens", 0, "the device's KV pool, as for serve")
	f.Float64Var(&cfg.GPUMemoryUtilization, "gpu-memory-utilization", 0, "share of the GPU's memory in use, as for serve")
	expertFlags(f, &cfg.CPUMoE, &cfg.NCPUMoE, &cfg.StreamExperts)
	f.IntVar(&cfg.MaxNumSeqs, "max-num-seqs", 0, "most requests running at once, as for serve")
	f.IntVar(&cfg.MaxNumBatchedTokens, "max-num-batched-tokens", 0, "most tokens in one step, as for serve")
	f.StringVar(&cfg.Out, "out", "", "also write the JSON to this `file`, for \"nearkv bench report\"; it replaces only an earlier plan")
	jsonFlag(f, &asJSON)
	return cmd
}

func benchCalibrateCommand() *cobra.Command {
	var config scheduler.Config
	cmd := &cobra.Command{
		Use:   "calibrate MODEL",
		Short: `Time this host's device and workers with a model's shape, and print JSON for "nearkv plan"`,
		Long: `Time this host's device and workers with a model's shape, and print JSON for "nearkv plan".
MODEL is a Hugging Face id, a folder, or a built-in shape. The weights are always dummy.`,
		Example: "  nearkv bench calibrate smollm2-135m --device-cpus 0 > calibration.json",
		Args:    modelArgument,
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := completeEngine(cmd, &config, args[0], newLogger(zap.InfoLevel)); err != nil {
				return err
			}
			if config.LoadFormat != "auto" && config.LoadFormat != "dummy" {
				return fmt.Errorf("--load-format %s: calibration loads no checkpoint, so leave the flag out", config.LoadFormat)
			}
			return plan.Calibrate(cmd.Context(), config, cmd.OutOrStdout())
		},
	}
	engineFlags(cmd.Flags(), &config)
	return cmd
}
