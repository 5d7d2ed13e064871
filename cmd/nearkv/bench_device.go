package main

import (
	"os"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/nearkv/nearkv/bench/device"
	"github.com/nearkv/nearkv/model/shapes"
)

func benchDeviceCommand() *cobra.Command {
	var cfg device.Config
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "device [MODEL]",
		Short: "Measure decode and prefill against the device's own ceilings",
		Long: `Measure the device's copy and matmul ceilings, and then time the engine, with dummy weights,
as a share of them. With --offload-ratio, it also times the round trip of a hand-off to a worker.

MODEL is a Hugging Face id, a folder, a GGUF file, or a built-in shape:
` + shapes.Listed() + `
By default it is the largest Llama that fits a GPU beside its KV, or smollm2-135m on the CPU.
A tag quantises a shape, as in llama-3-8b:Q4_K_M, and alone, as in :Q4_K_M, the default one.

  copy     bytes read + bytes written
  matmul   2 * size^3 FLOPs, on random operands
  decode   bytes of the layers' matrices and the head, as encoded, and of the KV that the batch attends to
  prefill  2 * (tokens * the layers' parameters + the head's) FLOPs,
           + 4 * heads * head size for each causal pair of tokens in each layer

Ceilings are the best of several rounds; decode and prefill are medians after a warm-up.
A missed target does not change the exit status. An error or Ctrl-C reports what was measured.`,
		Example: "  nearkv bench device\n  nearkv bench device llama-3.2-1b --batch-sizes 1,32 --context 4096 --json",
		Args:    cobra.MaximumNArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			if err := aboveZero(cmd, "context", "decode-steps", "prefill-tokens", "matmul-size", "top-p"); err != nil {
				return err
			}
			if len(args) == 1 {
				cfg.Model = args[0]
			}
			self, err := os.Executable()
			if err != nil {
				return err
			}
			cfg.Command = []string{self}
			result, err := device.Run(cmd.Context(), cfg, newLogger(zap.InfoLevel))
			return printResult(cmd, asJSON, result, err)
		},
	}
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&cfg.Device, "device", "auto", "auto (a GPU if there is one), cpu or cuda")
	f.StringVar(&cfg.DType, "dtype", "auto", "format of the weights, to which operands may be rounded too: auto (the model's), float32, float16 or bfloat16")
	f.BoolVar(&cfg.EnforceEager, "enforce-eager", false, "do not use CUDA graphs")
	f.StringVar(&cfg.KVCacheDType, "kv-cache-dtype", "", "format of the KV, as for nearkv serve (default auto)")
	f.Float64Var(&cfg.OffloadRatio, "offload-ratio", 0, "share of the KV that child workers hold, with the serial strategy (default no workers)")
	f.BoolVar(&cfg.CPUMoE, "cpu-moe", false, "keep a GPU's experts on the host, as for nearkv serve")
	f.IntVar(&cfg.NCPUMoE, "n-cpu-moe", 0, "the same for the first `N` layers")
	f.StringVar(&cfg.StreamExperts, "stream-experts", "", "the `tokens` in a step from which those are copied to the GPU, or none (default auto)")
	f.Float64Var(&cfg.TopP, "top-p", 0, "with which tokens are sampled; 1 turns it off (default 0.9)")
	f.IntVar(&cfg.DraftTokens, "draft-tokens", 0, "time steps in which each sequence verifies a draft of so many tokens (default no speculation)")
	f.IntSliceVar(&cfg.BatchSizes, "batch-sizes", nil, "sequences that decode together (default 1,2,4,8,16,32)")
	f.IntVar(&cfg.Context, "context", 0, "tokens in each decoding sequence's prompt (default 1024 on a GPU, 128 on the CPU)")
	f.IntVar(&cfg.DecodeSteps, "decode-steps", 0, "steps to time at each batch size (default 24)")
	f.IntVar(&cfg.PrefillTokens, "prefill-tokens", 0, "tokens to prefill, in one step (default 2048 on a GPU, 512 on the CPU)")
	f.Var(size{&cfg.CopyBytes}, "copy-memory", "each of the copy's two buffers; keep it far above the caches (default 1GiB)")
	f.IntVar(&cfg.MatMulSize, "matmul-size", 0, "side of the square product, a multiple of 64 (default 8192 on a GPU, 1024 on the CPU)")
	f.BoolVar(&cfg.CeilingsOnly, "ceilings-only", false, "measure the ceilings, and run no model")
	jsonFlag(f, &asJSON)
	return cmd
}
