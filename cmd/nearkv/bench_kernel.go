package main

import (
	"github.com/spf13/cobra"

	"github.com/nearkv/nearkv/bench/kernel"
)

const kvMemoryUsage = "KV that one pass reads; keep it far above the CPU's caches"

func gridFlags(cmd *cobra.Command, cfg *kernel.Grid) {
	cmd.Long += "\nFigures are medians over the rounds. NEARKV_ISA forces an instruction set."
	cmd.Args = cobra.NoArgs
	f := cmd.Flags()
	f.SortFlags = false
	f.IntSliceVar(&cfg.Groups, "groups", cfg.Groups, "query heads for each KV head")
	f.IntSliceVar(&cfg.HeadDims, "head-dims", cfg.HeadDims, "head sizes")
	f.IntSliceVar(&cfg.Threads, "threads", cfg.Threads, "thread counts (default: 1, and one for each core)")
	f.IntVar(&cfg.KVHeads, "kv-heads", cfg.KVHeads, "KV heads")
	f.StringVar(&cfg.DType, "dtype", cfg.DType, "the model's: float32, float16, or bfloat16, which lets AVX-512 BF16 round the operands")
	f.IntVar(&cfg.Rounds, "rounds", cfg.Rounds, "times that each pass runs")
	jsonFlag(f, &cfg.JSON)
}

func benchKernelCommand() *cobra.Command {
	cfg := kernel.DefaultConfig()
	cmd := &cobra.Command{
		Use:   "kernel",
		Short: "Measure decode attention against a plain read of memory",
		Long: `Run decode attention as a worker does, over pages as the allocator leaves them after churn.
Its passes alternate, on the same threads, with a plain sequential read of as many bytes, and with
a loop in registers that does attention's number of multiply-adds in float32.`,
		RunE: func(cmd *cobra.Command, _ []string) error { return kernel.Run(cmd.Context(), cfg, cmd.OutOrStdout()) },
	}
	cmd.AddCommand(benchSharedCommand(), benchBatchesCommand(), benchSparseCommand())
	gridFlags(cmd, &cfg.Grid)
	f := cmd.Flags()
	f.IntVar(&cfg.Context, "context", cfg.Context, "tokens in each sequence")
	f.IntSliceVar(&cfg.Positions, "positions", cfg.Positions, "query positions of each sequence, as in verifying a draft; passes with several alternate with passes with one")
	f.Var(size{&cfg.KVBytes}, "kv-memory", kvMemoryUsage)
	f.StringVar(&cfg.KVCacheDType, "kv-cache-dtype", "auto", "format of KV: auto (float16) or float16; or fp8 (fp8_e4m3), fp8_e5m2 or int8, whose passes alternate with float16's")
	return cmd
}

func benchSharedCommand() *cobra.Command {
	cfg := kernel.DefaultSharedConfig()
	cmd := &cobra.Command{
		Use:   "shared",
		Short: "Measure decode attention over a shared prefix, against distinct pages and the FMA peak",
		Long: `Run decode attention as a worker does, for sequences whose first pages are the same.
Its passes alternate with passes in which each sequence has its own copy of those pages, and with
a loop of float32 multiply-adds in registers on the same threads.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return kernel.RunShared(cmd.Context(), cfg, cmd.OutOrStdout())
		},
	}
	gridFlags(cmd, &cfg.Grid)
	f := cmd.Flags()
	f.IntVar(&cfg.Sequences, "sequences", cfg.Sequences, "sequences in the batch")
	f.IntVar(&cfg.SharedTokens, "shared-tokens", cfg.SharedTokens, "tokens that all sequences begin with")
	f.IntVar(&cfg.OwnTokens, "own-tokens", cfg.OwnTokens, "tokens that follow in each sequence")
	return cmd
}

func benchBatchesCommand() *cobra.Command {
	cfg := kernel.DefaultBatchesConfig()
	cmd := &cobra.Command{
		Use:   "batches",
		Short: "Measure decode attention on batches of several shapes, and through a whole worker",
		Long: `Run decode attention on each batch in turn, layer after layer, with as many layers as fill --kv-memory.
The last batch also goes through a real worker on the same cores, over shared memory: that adds
its page table, the storing of each row's KV, and a round trip for each layer.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return kernel.RunBatches(cmd.Context(), cfg, cmd.OutOrStdout())
		},
	}
	gridFlags(cmd, &cfg.Grid)
	cmd.Flags().StringSliceVar(&cfg.Batches, "batches", cfg.Batches, "batches, each as SEQUENCESxTOKENS")
	cmd.Flags().Var(size{&cfg.KVBytes}, "kv-memory", kvMemoryUsage)
	return cmd
}

func benchSparseCommand() *cobra.Command {
	cfg := kernel.DefaultSparseConfig()
	cmd := &cobra.Command{
		Use:   "sparse",
		Short: "Measure sparse attention against full attention",
		Long: `Run a layer as a worker does, storing each row's KV, and scoring and choosing pages included.
Its passes alternate with full attention, and with full attention that also weighs pages for self-drafting.
Keys are random, so the chosen pages are scattered.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return kernel.RunSparse(cmd.Context(), cfg, cmd.OutOrStdout())
		},
	}
	gridFlags(cmd, &cfg.Grid)
	f := cmd.Flags()
	f.IntVar(&cfg.Context, "context", cfg.Context, "tokens in each sequence")
	f.IntVar(&cfg.SparseTokens, "sparse-attention-tokens", cfg.SparseTokens, "how many of those a row reads")
	f.Var(size{&cfg.KVBytes}, "kv-memory", kvMemoryUsage)
	return cmd
}
