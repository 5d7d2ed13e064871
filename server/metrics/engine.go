package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/nearkv/nearkv/internal/step"
)

var (
	attended      = describe("nearkv_attention_tokens_total", "Context tokens attended in decode.", "place")
	workerReads   = describe("nearkv_worker_kv_tokens_read_total", "Context tokens that workers read to decode. One read serves all the tokens of a draft.")
	pages         = describe("nearkv_kv_pages", "KV pages, by whether a request holds them, the prefix cache does, or neither.", "place", "state")
	steps         = describe("nearkv_steps_total", "Engine steps.", "strategy")
	workers       = describe("nearkv_workers", "Workers that are leased, or lost.", "state")
	losses        = describe("nearkv_worker_losses_total", "Leases that ended in a fault.")
	joins         = describe("nearkv_worker_joins_total", "Leases taken after start-up.")
	lostTokens    = describe("nearkv_lost_kv_tokens_total", "Tokens of running requests whose KV was lost with a worker.")
	moves         = describe("nearkv_migrations_total", "Moves of a sequence's KV from one place to another.")
	ratio         = describe("nearkv_offload_ratio", "Share of decode attention that has run on workers, since the start.")
	deviceTime    = describe("nearkv_device_seconds_total", "Time with requests, by whether the device was working, waiting for workers or the host's experts, or idle between steps.", "state")
	workerTime    = describe("nearkv_worker_seconds_total", "Time that workers spent attending, summed over them.")
	transferTime  = describe("nearkv_transfer_seconds_total", "Time in copying pages on workers, and in waiting for their links.")
	misprediction = describe("nearkv_step_prediction_error", "Median relative error of the predicted time of the last 512 steps; 0 if nothing can be offloaded or drafted.")
)

// engineCollector reads an engine's counters at each scrape.
type engineCollector struct {
	engine step.Service
	model  string
}

// Describe implements prometheus.Collector.
func (c engineCollector) Describe(out chan<- *prometheus.Desc) { prometheus.DescribeByCollect(c, out) }

// Collect implements prometheus.Collector.
func (c engineCollector) Collect(out chan<- prometheus.Metric) {
	stats := c.engine.Stats()
	for place, tier := range map[string]step.TierStats{"device": stats.Device, "worker": stats.Workers} {
		counter(out, attended, tier.AttendedTokens, place)
		gauge(out, pages, tier.FreePages, place, "free")
		gauge(out, pages, tier.CachedPages, place, "cached")
		gauge(out, pages, tier.ActivePages, place, "active")
	}
	for strategy, n := range stats.Steps {
		counter(out, steps, n, step.Strategy(strategy).String())
	}
	gauge(out, workers, stats.WorkersUp, "up")
	gauge(out, workers, stats.WorkersDown, "down")
	counter(out, workerReads, stats.WorkerReadTokens)
	counter(out, losses, stats.WorkerLosses)
	counter(out, joins, stats.WorkerJoins)
	counter(out, lostTokens, stats.LostTokens)
	counter(out, moves, stats.Moves)
	counter(out, deviceTime, stats.Times.DeviceBusy, "busy")
	counter(out, deviceTime, stats.Times.DeviceWaiting, "waiting")
	counter(out, deviceTime, stats.Times.DeviceIdle, "idle")
	counter(out, workerTime, stats.Times.Workers)
	counter(out, transferTime, stats.Times.Transfer)
	onWorkers := stats.Workers.AttendedTokens
	gauge(out, ratio, float64(onWorkers)/float64(max(1, onWorkers+stats.Device.AttendedTokens)))
	gauge(out, misprediction, stats.Times.PredictionError)
	c.collectVLLM(out, &stats)
}
