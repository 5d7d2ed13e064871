package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"go.uber.org/zap"

	"github.com/nearkv/nearkv/cmd/nearkv/vllm"
	"github.com/nearkv/nearkv/model/shapes"
	"github.com/nearkv/nearkv/scheduler"
	"github.com/nearkv/nearkv/server"
)

// serveOptions are the flags of `nearkv serve`.
type serveOptions struct {
	engine scheduler.Config
	server server.Config
	log    logOptions

	// These are in the server's configuration once it is complete.
	names, origins  []string
	seed            int64
	shutdownSeconds int32
	silenceSeconds  int32
}

func serveCommand() *cobra.Command { return new(serveOptions).command() }

func (o *serveOptions) command() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve MODEL",
		Short: "Serve a Hugging Face model or a folder over OpenAI's and Anthropic's APIs",
		Long: `Serve a Hugging Face model or a folder over OpenAI's and Anthropic's APIs, as in "nearkv serve HuggingFaceTB/SmolLM2-135M-Instruct --offload-ratio 1".
It reads a "vllm serve" command line: flags that are not below are accepted if they change nothing here, or else refused (docs/serving.md).
With --load-format dummy, MODEL may be a built-in shape, which takes prompts as token ids. "nearkv plan --help" lists them.`,
		DisableFlagParsing: true, // pflag cannot read argparse's forms, such as -tp
		RunE:               o.run,
	}
	o.addFlags(cmd.Flags())
	cmd.InitDefaultHelpFlag()
	return cmd
}

func (o *serveOptions) addFlags(f *pflag.FlagSet) {
	c := &o.server
	f.String("config", "", "a YAML `file` of flags, such as \"port: 8000\"; the command line wins")
	f.String("model", "", "MODEL, as a flag")
	f.Lookup("model").Hidden = true
	f.StringVar(&c.Host, "host", "127.0.0.1", "address to listen on; 0.0.0.0 is all of them")
	f.IntVar(&c.Port, "port", 8000, "port to listen on; 0 picks a free one")
	f.StringArrayVar(&c.APIKeys, "api-key", nil, "`keys`, one of which a request must bring (default: $NEARKV_API_KEY or $VLLM_API_KEY, which ps does not show)")
	f.StringArrayVar(&o.origins, "allowed-origins", nil, "the web pages that may call it, as `origins` such as https://chat.example.com, or a JSON list of them")
	f.StringVar(&c.SSLCertFile, "ssl-certfile", "", "serve HTTPS with the certificate chain in this PEM `file`")
	f.StringVar(&c.SSLKeyFile, "ssl-keyfile", "", "the PEM `file` with that certificate's private key")
	f.Int32Var(&o.shutdownSeconds, "shutdown-timeout", 30, "`seconds` that running requests get to finish after SIGTERM")
	f.Int32Var(&o.silenceSeconds, "sse-keep-alive-interval", 0, "keep a silent stream alive after so many `seconds`, if that is sooner than the usual 10")
	f.StringArrayVar(&o.names, "served-model-name", nil, "the model's `names` in the API; answers use the first (default: MODEL)")
	f.StringVar(&c.ChatTemplate, "chat-template", "", "a Jinja `file`, or a template, to use instead of the model's")
	f.StringVar(&c.DefaultChatTemplateKwargs, "default-chat-template-kwargs", "", "variables for the template, as a `JSON` object; a request's own win")
	f.StringVar(&c.ToolCallParser, "tool-call-parser", "auto", "format of tool calls: auto (detected from the template), hermes, llama3_json, mistral, granite, gemma4, pythonic, openai or qwen3_xml")
	f.StringVar(&c.ReasoningParser, "reasoning-parser", "auto", "format of reasoning: auto (detected from the template), deepseek_r1, qwen3, mistral, granite, gemma4 or openai_gptoss")
	f.StringVar(&c.GenerationConfig, "generation-config", "auto", "sampling defaults: auto (the model's generation_config.json), vllm (neutral ones) or a folder with such a file")
	f.StringVar(&c.OverrideGenerationConfig, "override-generation-config", "", "sampling defaults that replace those, as a `JSON` object")
	f.Int64Var(&o.seed, "seed", 0, "seed for the requests that bring none (default: random)")
	f.StringVar(&c.SchedulingPolicy, "scheduling-policy", "priority", "priority, or fcfs, which refuses a request that has a priority")
	o.log.addFlags(f)
	engineFlags(f, &o.engine)
}

func (o *serveOptions) run(cmd *cobra.Command, args []string) error {
	line, lineErr := vllm.Parse(args, cmd.Flags())
	if line.Help {
		return cmd.Help()
	}
	unread, environmentErr := vllm.CheckEnvironment()
	if err := errors.Join(lineErr, environmentErr, o.complete(cmd, line.Model)); err != nil {
		return listMistakes(err)
	}
	log := o.server.Log
	for _, note := range line.NoEffect {
		log.Info("no effect: "+note.Reason, zap.Strings("flags", note.Flags))
	}
	if unread != nil {
		log.Warn("nearkv does not read these variables: see docs/serving.md", zap.Strings("names", unread))
	}
	if os.Getenv("KUBERNETES_SERVICE_HOST") != "" && !cmd.Flags().Changed("host") {
		log.Warn("this pod's Service and probes cannot reach 127.0.0.1: add --host 0.0.0.0, and an --api-key")
	}
	if !shapes.Has(line.Model) || o.engine.LoadFormat != "dummy" {
		return o.serve(cmd)
	}
	return shapes.InFolder(line.Model, func(dir string) error {
		o.engine.Model, o.server.ServedModelName = dir, cmp.Or(o.server.ServedModelName, line.Model)
		return o.serve(cmd)
	})
}

func (o *serveOptions) serve(cmd *cobra.Command) error {
	engine, err := scheduler.NewEngine(cmd.Context(), o.engine)
	if err != nil {
		return err
	}
	s, err := server.New(o.server, engine)
	if err == nil {
		_, _ = fmt.Fprintf(cmd.OutOrStdout(), "\nServing at %s. In another terminal, try:\n\n%s\n\n", s.URL(), s.Example())
		err = s.Serve(cmd.Context())
	}
	return errors.Join(err, engine.Close())
}

// complete finishes both configurations, and reports all that is wrong with them without loading the model.
func (o *serveOptions) complete(cmd *cobra.Command, model string) error {
	c := &o.server
	if len(o.names) > 0 {
		c.ServedModelName, c.ModelAliases = o.names[0], o.names[1:]
	}
	for _, name := range []string{"NEARKV_API_KEY", "VLLM_API_KEY"} {
		if key, set := os.LookupEnv(name); set && c.APIKeys == nil {
			c.APIKeys = []string{key}
		}
	}
	if cmd.Flags().Changed("seed") {
		c.Seed = &o.seed
	}
	c.ShutdownTimeout = cmp.Or(time.Duration(o.shutdownSeconds)*time.Second, time.Nanosecond)
	c.SSEKeepAliveInterval = time.Duration(o.silenceSeconds) * time.Second
	c.EnableLogRequests, c.EnableLogOutputs = o.log.requests, o.log.outputs
	var originsErr, logErr, modelErr error
	c.AllowedOrigins, originsErr = flattenOrigins(o.origins)
	c.Log, logErr = o.log.logger()
	if model == "" {
		model = "MODEL"
		modelErr = errors.New("`nearkv serve` takes one MODEL, a Hugging Face id, a folder or a GGUF file: put it before the flags")
	}
	if _, err := os.Stat(model); err != nil && shapes.Has(model) && o.engine.LoadFormat != "dummy" {
		modelErr = fmt.Errorf("%s is a built-in shape, which has only dummy weights: give --load-format dummy", model)
	}
	flagsErr := completeEngine(cmd, &o.engine, model, c.Log)
	return errors.Join(modelErr, originsErr, logErr, flagsErr, scheduler.Check(o.engine), server.Check(*c))
}

// flattenOrigins takes origins, and JSON lists of them.
func flattenOrigins(values []string) (origins []string, err error) {
	for _, value := range values {
		list := []string{value}
		if strings.HasPrefix(strings.TrimSpace(value), "[") && json.Unmarshal([]byte(value), &list) != nil {
			return nil, fmt.Errorf(`--allowed-origins %s is not a JSON list of strings: quote it, as in '["https://chat.example.com"]'`, value)
		}
		origins = append(origins, list...)
	}
	return origins, nil
}

// listMistakes puts a heading over an error of several lines.
func listMistakes(err error) error {
	if !strings.Contains(err.Error(), "\n") {
		return err
	}
	return fmt.Errorf("the server cannot start as asked (see `nearkv serve --help` and docs/serving.md):\n  %s", strings.ReplaceAll(err.Error(), "\n", "\n  "))
}
