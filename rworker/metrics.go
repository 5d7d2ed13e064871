package rworker

import (
	"net/http"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"
)

// refusal is why a connection or a lease was turned away.
type refusal uint8

const (
	refusedToken refusal = iota
	refusedTLS
	refusedUser
	refusedFiles
	refusedFlood
	refusedVersion
	refusedInvalid
	refusedMemory
	refusedLeased
	refusedDraining
	refusals
)

func (r refusal) String() string {
	return [refusals]string{"token", "tls", "user", "files", "flood", "version", "invalid", "memory", "leased", "draining"}[r]
}

var kindNames = [...]string{"step", "attend", "read_pages", "write_pages", "read_weights"} // [kind-KindStep]

// counters cover the worker's whole life. A request only adds to them, and a scrape only loads them.
type counters struct {
	requests           [len(kindNames)]atomic.Int64
	attending, copying atomic.Int64 // time.Duration

	leases, failures atomic.Int64
	refusals         [refusals]atomic.Int64
	kvTokens         atomic.Int64 // of the current lease
}

// collector reads a service's metrics.
type collector struct{ *service }

// Describe promises nothing, since some series exist only during a lease.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	// A label is a name and a value.
	emit := func(kind prometheus.ValueType, name, help string, value float64, label ...string) {
		half := len(label) / 2
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("nearkv_worker_"+name, help, label[:half], nil), kind, value, label[half:]...)
	}
	const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue
	truth := map[bool]float64{true: 1}
	n := &c.counters
	emit(gauge, "info", "Always 1. The instruction set of the worker's kernels.", 1, "isa", c.set.ISA().String())
	emit(gauge, "threads", "Threads that compute attention.", float64(len(c.cpus)))
	emit(gauge, "leased", "1 while a scheduler holds the worker.", truth[n.kvTokens.Load() > 0])
	emit(gauge, "draining", "1 once the worker has been told to stop.", truth[c.drains()])
	emit(gauge, "kv_capacity_bytes", "Memory that the worker offers for KV.", float64(c.kvBytes))
	emit(gauge, "kv_capacity_tokens", "Tokens that the current lease can hold.", float64(n.kvTokens.Load()))
	emit(counter, "leases_total", "Leases granted.", float64(n.leases.Load()))
	emit(counter, "invalid_requests_total", "Requests that failed a check, and so ended their lease.", float64(n.failures.Load()))
	emit(counter, "attention_seconds_total", "Time in attention.", time.Duration(n.attending.Load()).Seconds())
	emit(counter, "copy_seconds_total", "Time in reading and writing pages.", time.Duration(n.copying.Load()).Seconds())
	for node, bytes := range c.resident() {
		emit(gauge, "resident_bytes", "Memory that the current lease's KV takes on each NUMA node.", float64(bytes), "node", strconv.Itoa(node))
	}
	for reason := range refusals {
		emit(counter, "refusals_total", "Connections and leases turned away.", float64(n.refusals[reason].Load()), "reason", reason.String())
	}
	for i, name := range kindNames {
		emit(counter, "requests_total", "Requests answered.", float64(n.requests[i].Load()), "kind", name)
	}
}

func (s *service) metricsServer() *http.Server {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{s}, collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{EnableOpenMetrics: true, MaxRequestsInFlight: 4}))
	return &http.Server{Handler: mux, ReadTimeout: handshakeTime, WriteTimeout: time.Minute, IdleTimeout: 2 * time.Minute, MaxHeaderBytes: maxHeaderBytes}
}
