package load

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/nearkv/nearkv/bench/trace"
)

// Run sends the workload that cfg describes. It returns an error only if the
// run could not start: failed requests and an interrupt are in the Result.
func Run(ctx context.Context, cfg Config, progress io.Writer) (*Result, error) {
	transport := newTransport()
	defer transport.CloseIdleConnections()
	return run(ctx, cfg, transport, progress)
}

func run(ctx context.Context, cfg Config, transport http.RoundTripper, progress io.Writer) (*Result, error) {
	cfg, err := normalize(cfg)
	if err != nil {
		return nil, err
	}
	requests, summary, err := workload(cfg)
	if err != nil {
		return nil, err
	}
	cfg.NumPrompts = len(requests)
	c := newClient(cfg, transport)
	warnings, err := c.prepare(ctx, requests)
	if ctx.Err() != nil {
		return nil, fmt.Errorf("interrupted before the first measured request: %w", ctx.Err())
	}
	if err != nil {
		return nil, err
	}
	meter := newMeter(progress, c.cfg, warnings)
	stopWatching := c.watch(ctx)
	start := time.Now()
	outcomes := c.play(ctx, start, requests, meter.add)
	elapsed := time.Since(start)
	server, drafts, serverWarnings := stopWatching()
	meter.close()
	lag, lagWarnings := punctuality(outcomes)
	result := newResult(c.cfg, start, summarize(outcomes, elapsed), slices.Concat(warnings, serverWarnings, lagWarnings))
	result.Server, result.Drafts, result.Lag = server, drafts, lag
	if drafts != nil && drafts.Accepted > 0 { // a trace's prompts are random too
		result.Warnings = append(result.Warnings, loopWarning)
	}
	result.Goodput = result.Objectives.goodput(outcomes, result.DurationSeconds)
	if summary != nil {
		result.setTrace(cfg.Trace, *summary)
	}
	return result, nil
}

// prepare settles the model and the prompt format, with a short request that is
// not measured. A mistake in the setup then gives one message, not a failure for
// every prompt.
func (c *client) prepare(ctx context.Context, requests []trace.Request) (warnings []string, err error) {
	models, err := c.models(ctx)
	if c.cfg.Model == "" {
		if err != nil {
			return nil, err
		}
		c.cfg.Model = models[0].ID
	}
	// A server that was given a model's name need not list it, nor say how long a request may be.
	if i := slices.IndexFunc(models, func(m listedModel) bool { return m.ID == c.cfg.Model }); i >= 0 && models[i].MaxModelLen > 0 {
		if err := fit(requests, models[i].MaxModelLen, c.cfg.Trace); err != nil {
			return nil, err
		}
	}
	// The largest id shows whether the model's vocabulary is large enough.
	probe := trace.Request{InputTokens: 1, OutputTokens: 1, Prompt: func(vocab int) []int32 { return []int32{int32(vocab - 1)} }}
	auto := c.cfg.PromptFormat == PromptAuto
	if auto {
		c.cfg.PromptFormat = PromptIDs
	}
	err = c.send(ctx, probe).err
	if err == nil {
		return nil, nil
	}
	fix := "check --base-url, --endpoint and --model"
	if r, _ := errors.AsType[refusal](err); r.status == http.StatusBadRequest || r.status == http.StatusUnprocessableEntity {
		fix = "if the server does not know ignore_eos, pass --ignore-eos=false"
		if c.cfg.PromptFormat == PromptIDs {
			fix = fmt.Sprintf("if the model has fewer than %d tokens, lower --random-vocab-size", c.cfg.VocabSize)
		}
		if auto {
			c.cfg.PromptFormat = PromptText
			textErr := c.send(ctx, probe).err
			if textErr == nil {
				return []string{fmt.Sprintf("prompts are random words, since the server refused token ids (%v); %s", err, fix)}, nil
			}
			if textErr.Error() != err.Error() {
				err = fmt.Errorf("%w (with token ids); %w (with text)", err, textErr)
			}
		}
	}
	return nil, fmt.Errorf("a trial request to %s%s failed: %w%s", c.cfg.BaseURL, c.cfg.Endpoint, err, advice(err, fix))
}

// fit refuses a workload of which the server would refuse or cut a part.
func fit(requests []trace.Request, limit int, t trace.Config) error {
	over, longest := 0, 0
	for _, r := range requests {
		if tokens := r.InputTokens + r.OutputTokens; tokens > limit {
			over++
			longest = max(longest, tokens)
		}
	}
	if over == 0 {
		return nil
	}
	fix := "lower --random-input-len or --random-output-len"
	if t.Path != "" {
		// Rounding moves each of the two lengths by up to a token, at either scale.
		scale := cmp.Or(t.LengthScale, 1) * float64(max(1, limit-2)) / float64(longest+2)
		digit := math.Pow(10, math.Floor(math.Log10(scale))-1)
		fix = fmt.Sprintf("shrink all with --trace-length-scale %.2g, or leave those out with --trace-max-tokens %d", math.Floor(scale/digit)*digit, limit)
	}
	return fmt.Errorf("%d of %d requests exceed the server's max_model_len of %d, the longest with %d tokens of input and output: %s",
		over, len(requests), limit, longest, fix)
}
