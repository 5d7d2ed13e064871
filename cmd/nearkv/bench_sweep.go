package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/nearkv/nearkv/bench/sweep"
	"github.com/nearkv/nearkv/cmd/nearkv/vllm"
	"github.com/nearkv/nearkv/model/shapes"
)

func benchSweepCommand() *cobra.Command {
	cfg := sweep.DefaultConfig()
	cmd := &cobra.Command{
		Use:   "sweep MODEL --out DIR [flags] [-- SERVE FLAGS]",
		Short: "Measure a server under every combination of strategy, offload ratio and load",
		Long: `Start "nearkv serve" for each combination of the lists below, send it the same prompts, and store
the figures in DIR as sweep.json and sweep.csv. Lists have commas between their values.
MODEL is a Hugging Face id, a folder, a GGUF file, or a built-in shape with dummy weights:
` + shapes.Listed() + `

Every load and pool also runs gpu-only. Combinations that are impossible or repeat another are
left out, and counted. Other flags of "nearkv serve" go after --. Nothing is drafted unless
--speculative-config is among them, and gpu-only then gets it too, but for the method self.

Results are stored after each run, and the same command resumes. A run that fails is stored with
its error; the sweep goes on, and its exit status is not zero. "nearkv bench report DIR" draws the charts.`,
		Example: "  nearkv bench sweep smollm2-135m --out results --offload-ratio 0.5,1,auto --max-concurrency 4,16 \\\n" +
			"    --num-prompts 16 --random-input-len 128 --random-output-len 64 --device-kv-tokens 768 -- --device-cpus 0",
		DisableFlagsInUseLine: true,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if dash := cmd.ArgsLenAtDash(); dash >= 0 {
				cfg.ServeFlags, err = parseServeFlags(args[dash:])
				if err != nil {
					return err
				}
				args = args[:dash]
			}
			self, err := os.Executable()
			err = cmp.Or(err, modelArgument(cmd, args))
			if err != nil {
				return err
			}
			cfg.Model, cfg.Command = args[0], []string{self}
			return sweep.Run(cmd.Context(), cfg, cmd.OutOrStdout(), cmd.ErrOrStderr())
		},
	}
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return fmt.Errorf("%w (see `%s --help`; flags of `nearkv serve` go after --)", err, cmd.CommandPath())
	})
	f := cmd.Flags()
	f.SortFlags = false
	f.StringVar(&cfg.Out, "out", "", "the `folder` for the results")
	f.StringSliceVar(&cfg.Strategies, "strategy", cfg.Strategies, "a `list` of auto, gpu-only, serial, symmetric, asymmetric, delayed and stream")
	f.StringSliceVar(&cfg.OffloadRatios, "offload-ratio", cfg.OffloadRatios, "a `list` of auto and numbers from 0 to 1")
	f.StringSliceVar(&cfg.Workers, "workers", nil, "a `list` of auto, none and numbers of child workers (default auto)")
	f.IntSliceVar(&cfg.DelayDepths, "delay-depth", nil, "a `list` of depths for the delayed strategy (default 1)")
	f.IntSliceVar(&cfg.DeviceKVTokens, "device-kv-tokens", cfg.DeviceKVTokens, "a `list` of sizes of the device's KV pool; 0 is the server's default")
	f.IntSliceVar(&cfg.Interference, "interference", cfg.Interference, "a `list` of thread counts of a job that reads memory on the workers' cores")
	f.IntSliceVar(&cfg.MaxConcurrencies, "max-concurrency", cfg.MaxConcurrencies, "a `list` of limits on requests in flight; 0 is none")
	f.Float64SliceVar(&cfg.RequestRates, "request-rate", cfg.RequestRates, "a `list` of arrivals a second; inf sends all at once, or at a trace's own times")

	workload := pflag.NewFlagSet("load", pflag.ContinueOnError)
	workload.SortFlags = false
	loadFlags(workload, &cfg.Load)
	f.AddFlagSet(workload) // but for the two that are lists here
	f.IntVar(&cfg.Load.VocabSize, "random-vocab-size", 0, "draw prompt ids below this (default: the model's vocabulary, up to 32000)")

	f.IntVar(&cfg.Repeats, "repeats", cfg.Repeats, "runs of each setting")
	f.BoolVar(&cfg.Interleave, "interleave", cfg.Interleave, "go through all settings for each repeat; --interleave=false starts each server only once")
	f.IntVar(&cfg.NumWarmups, "num-warmups", cfg.NumWarmups, "requests that each new server gets before it is measured")
	f.DurationVar(&cfg.RunTimeout, "run-timeout", 0, "fail a run that takes longer (default: no limit)")
	f.BoolVar(&cfg.RetryFailed, "retry-failed", false, "when resuming, also repeat the runs that failed")
	f.BoolVar(&cfg.DryRun, "dry-run", false, "list the servers and their runs, and start nothing")
	return cmd
}

// parseServeFlags reads args as `nearkv serve` would, so that a mistake shows before any server starts.
func parseServeFlags(args []string) (flags []sweep.Flag, err error) {
	line, err := vllm.Parse(args, serveCommand().Flags())
	if line.Model != "" {
		err = errors.Join(err, fmt.Errorf("%q is not a flag, and MODEL goes before --", line.Model))
	} else if line.Help {
		err = pflag.ErrHelp
	}
	if err != nil {
		return nil, fmt.Errorf("after --: %w (see `nearkv serve --help`)", err)
	}
	for _, setting := range line.Settings {
		flags = append(flags, sweep.Flag(setting))
	}
	return flags, nil
}
