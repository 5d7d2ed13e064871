package metrics

import (
	"slices"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nearkv/nearkv/internal/step"
)

// engineIndex is vLLM's label for a data-parallel rank. A server has one engine.
const engineIndex = "0"

var (
	running      = describeVLLM("vllm:num_requests_running", "Requests that have been admitted.", "model_name")
	waiting      = describeVLLM("vllm:num_requests_waiting", "Requests that wait to be admitted, preempted ones included.", "model_name")
	usage        = describeVLLM("vllm:kv_cache_usage_perc", "Share of the device's and the workers' KV pages that are active; 1 is all.", "model_name")
	preemptions  = describeVLLM("vllm:num_preemptions_total", "Preemptions.", "model_name")
	prompted     = describeVLLM("vllm:prompt_tokens_total", "Prompt tokens, cached or not, of requests that have produced a token.", "model_name")
	generated    = describeVLLM("vllm:generation_tokens_total", "Generated tokens.", "model_name")
	cacheQueries = describeVLLM("vllm:prefix_cache_queries_total", "Prompt tokens looked up in the prefix cache, at a request's first admission.", "model_name")
	cacheHits    = describeVLLM("vllm:prefix_cache_hits_total", "Prompt tokens that the prefix cache held.", "model_name")
	drafts       = describeVLLM("vllm:spec_decode_num_drafts_total", "Drafts that were verified.", "model_name")
	drafted      = describeVLLM("vllm:spec_decode_num_draft_tokens_total", "Tokens in those drafts.", "model_name")
	accepted     = describeVLLM("vllm:spec_decode_num_accepted_tokens_total", "Draft tokens that were accepted.", "model_name")
	acceptedAt   = describeVLLM("vllm:spec_decode_num_accepted_tokens_per_pos_total", "Draft tokens that were accepted, by their position in the draft.", "model_name", "position")
	iterations   = describeVLLM("vllm:iteration_tokens_total", "Tokens that an engine step computed.", "model_name")
	cacheConfig  = describeVLLM("vllm:cache_config_info", "The KV pools of the device and the workers together; always 1.",
		"block_size", "num_gpu_blocks", "kv_cache_size_tokens", "kv_cache_max_concurrency", "enable_prefix_caching")
)

func describeVLLM(name, help string, labels ...string) *prometheus.Desc {
	return prometheus.NewDesc(name, help, labels, prometheus.Labels{"engine": engineIndex})
}

func (c engineCollector) collectVLLM(out chan<- prometheus.Metric, stats *step.Stats) {
	gauge(out, running, stats.Running, c.model)
	gauge(out, waiting, stats.Waiting, c.model)
	counter(out, preemptions, stats.Preemptions, c.model)
	counter(out, prompted, stats.PromptTokens, c.model)
	counter(out, generated, stats.GeneratedTokens, c.model)
	counter(out, cacheQueries, stats.CacheQueries, c.model)
	counter(out, cacheHits, stats.CacheHits, c.model)
	out <- stepSizes(stats, c.model)

	var allAccepted uint64
	for position, n := range stats.Drafts.Accepted[:c.engine.Model().Speculation.MaxTokens] {
		counter(out, acceptedAt, n, c.model, strconv.Itoa(position))
		allAccepted += n
	}
	counter(out, drafts, stats.Drafts.Drafts, c.model)
	counter(out, drafted, stats.Drafts.Tokens, c.model)
	counter(out, accepted, allAccepted, c.model)

	// A router takes num_gpu_blocks for the room that requests and cached prefixes have, so workers' pages count.
	var active, total int
	for _, tier := range []step.TierStats{stats.Device, stats.Workers} {
		active += tier.ActivePages
		total += tier.FreePages + tier.CachedPages + tier.ActivePages
	}
	gauge(out, usage, float64(active)/float64(max(total, 1)), c.model)
	model, tokens, caching := c.engine.Model(), total*step.PageTokens, "False" // as Python spells it
	if model.PrefixCaching {
		caching = "True"
	}
	concurrency := strconv.FormatFloat(float64(tokens)/float64(model.MaxModelLen-model.SlidTokens), 'f', -1, 64)
	gauge(out, cacheConfig, 1, strconv.Itoa(step.PageTokens), strconv.Itoa(total), strconv.Itoa(tokens), concurrency, caching)
}

// stepSizes is exact, since each of vLLM's bounds is a power of two, and so the end of a class in StepRows.
func stepSizes(stats *step.Stats, model string) prometheus.Metric {
	var count uint64
	buckets := make(map[float64]uint64, len(stepTokens))
	for class, n := range stats.StepRows {
		count += n
		if bound := float64(int(1) << class); slices.Contains(stepTokens, bound) {
			buckets[bound] = count
		}
	}
	return prometheus.MustNewConstHistogram(iterations, count, float64(stats.Rows), buckets, model)
}
