package main

import (
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"go.uber.org/zap"

	"github.com/nearkv/nearkv/bench/perplexity"
	"github.com/nearkv/nearkv/scheduler"
)

func benchPerplexityCommand() *cobra.Command {
	var config scheduler.Config
	var cfg perplexity.Config
	var file string
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "perplexity MODEL --text-file FILE",
		Short: "Measure perplexity by teacher-forced decode",
		Long: `Cut the start of a text into sequences, and have the engine decode each one token by token.
Every token after a sequence's prompt is scored. Run it twice to see what a lossy option costs.
A needle is a sentence with a number, hidden in the prompt. After the prompt, the engine decodes its
words again, and has found it if greedy decoding would then give the number.`,
		Example: "  nearkv bench perplexity HuggingFaceTB/SmolLM2-135M-Instruct --text-file book.txt --offload-ratio 1 --kv-cache-dtype int8",
		Args:    modelArgument,
		RunE: func(cmd *cobra.Command, args []string) error {
			text, err := os.ReadFile(file)
			if err != nil {
				return fmt.Errorf("--text-file: %w", err)
			}
			cfg.Text = string(text)
			return withEngine(cmd, config, args[0], newLogger(zap.InfoLevel), func(engine *scheduler.Engine) error {
				result, err := perplexity.Run(cmd.Context(), cfg, engine.Service())
				return printResult(cmd, asJSON, result, err)
			})
		},
	}
	f := cmd.Flags()
	f.StringVar(&file, "text-file", "", "the text, in a UTF-8 `file`")
	f.IntVar(&cfg.Sequences, "sequences", 16, "sequences to score")
	f.IntVar(&cfg.Context, "context", 1024, "tokens in each sequence")
	f.IntVar(&cfg.PromptTokens, "prompt-tokens", 1, "how many of those are a prompt")
	f.IntVar(&cfg.Needles, "needles", 0, "needles in each prompt")
	jsonFlag(f, &asJSON)
	engineFlags(f, &config)
	config.SpeculativeConfig, f.Lookup("speculative-config").DefValue = "none", "none" // so that each token is a step of its own
	cmd.MarkFlagsOneRequired("text-file")
	return cmd
}
