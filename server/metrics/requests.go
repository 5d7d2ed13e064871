package metrics

import (
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/server/core"
)

// requests implements core.Observer. As in vLLM, each answer counts as a request.
// Every series is made at the start, so the engine's loop looks up no label.
type requests struct {
	firstToken, interToken, deviceGaps, workerGaps        prometheus.Observer
	endToEnd, queue, prefill, decode, inference, perToken prometheus.Observer
	prompt, computed, generated, maxTokens                prometheus.Observer
	choices, longest                                      prometheus.Observer

	cached, fromCache, fromCompute prometheus.Counter
	finished                       map[step.Finish]prometheus.Counter
}

func newRequests(registry prometheus.Registerer, modelName string, maxModelLen int) requests {
	factory, labels := promauto.With(registry), prometheus.Labels{"model_name": modelName, "engine": engineIndex}
	histogram := func(name string, bounds []float64, help string) prometheus.Observer {
		return factory.NewHistogram(prometheus.HistogramOpts{Name: name, Help: help, ConstLabels: labels, Buckets: bounds})
	}
	counters := func(name, help string, by ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help, ConstLabels: labels}, by)
	}
	finished := counters("vllm:request_success_total", "Accepted requests that have ended, by reason.", "finished_reason")
	sources := counters("vllm:prompt_tokens_by_source_total", "Prompt tokens of ended requests, by where their KV came from.", "source")
	gaps := factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "nearkv_token_gap_seconds", Help: "Time between consecutive outputs, by whether the sequence has KV on a worker.", Buckets: gapSeconds,
	}, []string{"place"})
	tokens := requestTokens(maxModelLen)
	return requests{
		firstToken: histogram("vllm:time_to_first_token_seconds", firstTokenSeconds, "Time to a request's first token, with tokenizing and queueing."),
		interToken: histogram("vllm:inter_token_latency_seconds", interTokenSeconds, "Time between a request's consecutive outputs: a token, or all that one step of speculation gave."),
		deviceGaps: gaps.WithLabelValues("device"),
		workerGaps: gaps.WithLabelValues("worker"),

		endToEnd:  histogram("vllm:e2e_request_latency_seconds", requestSeconds, "Time from before tokenizing to a request's end."),
		queue:     histogram("vllm:request_queue_time_seconds", requestSeconds, "Time from entering the queue to the first admission."),
		prefill:   histogram("vllm:request_prefill_time_seconds", requestSeconds, "Time from the first admission to the first token."),
		decode:    histogram("vllm:request_decode_time_seconds", requestSeconds, "Time from the first token to the last."),
		inference: histogram("vllm:request_inference_time_seconds", requestSeconds, "Time from the first admission to the last token."),
		perToken:  histogram("vllm:request_time_per_output_token_seconds", interTokenSeconds, "A request's mean time between tokens; 0 if it had one."),

		prompt:    histogram("vllm:request_prompt_tokens", tokens, "Tokens in a request's prompt."),
		computed:  histogram("vllm:request_prefill_kv_computed_tokens", tokens, "Tokens in a request's prompt that were not cached."),
		generated: histogram("vllm:request_generation_tokens", tokens, "Tokens that a request generated."),
		maxTokens: histogram("vllm:request_params_max_tokens", tokens, "The most tokens that a request could have generated."),
		choices:   histogram("vllm:request_params_n", choiceCounts, "Answers to one prompt."),
		longest:   histogram("vllm:request_max_num_generation_tokens", tokens, "Tokens in the longest answer to one prompt."),

		cached:      counters("vllm:prompt_tokens_cached_total", "Prompt tokens of ended requests that the prefix cache held.").WithLabelValues(),
		fromCache:   sources.WithLabelValues("local_cache_hit"),
		fromCompute: sources.WithLabelValues("local_compute"),
		finished: map[step.Finish]prometheus.Counter{
			step.FinishStop:      finished.WithLabelValues("stop"),
			step.FinishLength:    finished.WithLabelValues("length"),
			step.FinishCancelled: finished.WithLabelValues("abort"),
			step.FinishError:     finished.WithLabelValues("error"),
		},
	}
}

// FirstToken records a request's time to its first token.
func (r *requests) FirstToken(sinceStart time.Duration) { r.firstToken.Observe(sinceStart.Seconds()) }

// NextToken records the gap before any later token.
func (r *requests) NextToken(sinceLast time.Duration, offloaded bool) {
	r.interToken.Observe(sinceLast.Seconds())
	if offloaded {
		r.workerGaps.Observe(sinceLast.Seconds())
	} else {
		r.deviceGaps.Observe(sinceLast.Seconds())
	}
}

// Finished records a request's end.
func (r *requests) Finished(s core.Summary) {
	r.finished[s.Finish].Inc()
	computed := float64(s.PromptTokens - s.CachedTokens)
	if s.GeneratedTokens > 0 { // these split vllm:prompt_tokens_total, which counts from the first token
		r.cached.Add(float64(s.CachedTokens))
		r.fromCache.Add(float64(s.CachedTokens))
		r.fromCompute.Add(computed)
	}
	if s.Finish == step.FinishCancelled { // its length and duration were the client's choice, and vLLM leaves them out
		return
	}
	r.endToEnd.Observe(s.Total.Seconds())
	r.prompt.Observe(float64(s.PromptTokens))
	r.generated.Observe(float64(s.GeneratedTokens))
	r.maxTokens.Observe(float64(s.MaxTokens))
	if s.Choices > 0 {
		r.choices.Observe(float64(s.Choices))
		r.longest.Observe(float64(s.Longest))
	}
	if s.GeneratedTokens > 0 { // one that failed sooner has no phases
		r.computed.Observe(computed)
		r.queue.Observe(s.Queued.Seconds())
		r.prefill.Observe(s.Prefill.Seconds())
		r.decode.Observe(s.Decode.Seconds())
		r.inference.Observe((s.Prefill + s.Decode).Seconds())
		r.perToken.Observe(s.Decode.Seconds() / float64(max(1, s.GeneratedTokens-1)))
	}
}
