package load

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync"
	"time"
)

const sampleInterval = time.Second

// watch samples a server's metrics from now on. stop takes a last sample,
// even after ctx has ended, and returns the server, nil if it is not nearkv, its drafts, and warnings.
func (c *client) watch(ctx context.Context) (stop func() (*Server, *Drafts, []string)) {
	first, err := c.scrape(ctx)
	if err != nil {
		var warnings []string
		if !otherServer(err) && ctx.Err() == nil {
			warnings = []string{fmt.Sprintf("the result names no device or KV pool, since /metrics could not be read (%v)", err)}
		}
		return func() (*Server, *Drafts, []string) { return nil, nil, warnings }
	}
	w := &watcher{first: first, last: first}
	sampling, cancel := context.WithCancel(ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for ticks := time.Tick(sampleInterval); sampling.Err() == nil; {
			select {
			case <-ticks:
				if p, err := c.scrape(sampling); sampling.Err() == nil {
					w.add(p, err)
				}
			case <-sampling.Done():
			}
		}
	})
	return func() (*Server, *Drafts, []string) {
		cancel()
		wg.Wait()
		w.add(c.scrape(context.WithoutCancel(ctx)))
		server, warnings := w.result()
		if first[deviceMetric] == nil {
			server = nil
		}
		if w.restarted {
			return server, nil, warnings
		}
		return server, draftsBetween(first, w.last), warnings
	}
}

// watcher folds samples as they come, so that a long run takes no more memory.
type watcher struct {
	first, last     page // first is from before the run, so its GPU readings are left out
	samples, missed int
	cause           error // of the latest miss
	restarted       bool

	gpu                *GPU
	utilization, power mean
}

func (w *watcher) add(p page, err error) {
	if err != nil {
		w.missed++
		w.cause = err
		return
	}
	const started = "process_start_time_seconds"
	w.restarted = w.restarted || attended(w.last, p, "device") < 0 || attended(w.last, p, "worker") < 0 ||
		orZero(p.value(started, ""))-orZero(w.last.value(started, "")) > 1 // it shifts a little with the clock
	w.samples++
	w.last = p
	if p["nearkv_gpu_info"] == nil {
		return
	}
	w.gpu = cmp.Or(w.gpu, &GPU{})
	g := w.gpu
	g.Samples++
	g.Name = cmp.Or(g.Name, cmp.Or(p.labels("nearkv_gpu_info", "name")...))
	g.DriverVersion = cmp.Or(g.DriverVersion, cmp.Or(p.labels("nearkv_gpu_info", "driver_version")...))
	g.MeanUtilization = w.utilization.add(p.value("nearkv_gpu_utilization_ratio", ""))
	g.MeanPowerWatts = w.power.add(p.value("nearkv_gpu_power_watts", ""))
	for name, peak := range map[string]**float64{
		"memory_used_bytes": &g.PeakMemoryBytes, "memory_total_bytes": &g.MemoryTotalBytes, "power_limit_watts": &g.PowerLimitWatts,
		"pcie_generation": &g.PCIeGeneration, "pcie_max_generation": &g.PCIeMaxGeneration,
		"pcie_width_lanes": &g.PCIeWidth, "pcie_max_width_lanes": &g.PCIeMaxWidth,
	} {
		if x := p.value("nearkv_gpu_"+name, ""); x != nil && (*peak == nil || *x > **peak) {
			*peak = x
		}
	}
	for _, text := range p.labels("nearkv_gpu_numa_node_info", "node") {
		if node, err := strconv.Atoi(text); err == nil && !slices.Contains(g.NUMANodes, node) {
			g.NUMANodes = append(g.NUMANodes, node)
		}
	}
	slices.Sort(g.NUMANodes)
}

func (w *watcher) result() (s *Server, warnings []string) {
	const capacity = "nearkv_kv_capacity_tokens"
	s = &Server{
		Device: cmp.Or(w.first.labels(deviceMetric, "name")...), DType: cmp.Or(w.first.labels(deviceMetric, "dtype")...),
		Quantization: cmp.Or(w.first.labels(deviceMetric, "quantization")...), KVCacheDType: cmp.Or(w.first.labels(deviceMetric, "kv_cache_dtype")...),
		KVTokens: w.first.value(capacity, "device"), WorkerKVTokens: w.first.value(capacity, "worker"), GPU: w.gpu,
	}
	if tokens := w.first.value("nearkv_sparse_attention_tokens", ""); tokens != nil {
		s.SparseTokens = int(*tokens)
	}
	device, worker := attended(w.first, w.last, "device"), attended(w.first, w.last, "worker")
	if w.restarted {
		warnings = append(warnings, "the offload ratio is unknown: the server restarted during the run, or several share --base-url")
	} else if device+worker > 0 {
		s.OffloadRatio = new(worker / (device + worker))
	}
	if read := rise(w.first, w.last, "nearkv_worker_kv_tokens_read_total", ""); read > 0 && !w.restarted {
		s.WorkerReadTokens, s.TokensPerRead = read, worker/read
	}
	spent := func(what, state string) float64 { return rise(w.first, w.last, "nearkv_"+what+"_seconds_total", state) }
	t := StepTime{DeviceBusy: spent("device", "busy"), DeviceWaiting: spent("device", "waiting"), DeviceIdle: spent("device", "idle"), Workers: spent("worker", ""), Transfer: spent("transfer", "")}
	if !w.restarted && t.DeviceBusy > 0 {
		s.Time = &t
	}
	if before, after := orZero(s.WorkerKVTokens), orZero(w.last.value(capacity, "worker")); after != before {
		warnings = append(warnings, fmt.Sprintf("the workers' KV pool went from %.0f to %.0f tokens during the run: see the server's log", before, after))
	}
	if w.missed > 0 {
		warnings = append(warnings, fmt.Sprintf("the server's figures may cover only part of the run: %d of %d readings of /metrics failed (%v)",
			w.missed, w.missed+w.samples, w.cause))
	}
	return s, warnings
}

// attended returns the context tokens that a place read in decode between two samples.
func attended(from, to page, place string) float64 {
	return rise(from, to, "nearkv_attention_tokens_total", place)
}

func rise(from, to page, name, place string) float64 {
	return orZero(to.value(name, place)) - orZero(from.value(name, place))
}

func orZero(x *float64) float64 { return *cmp.Or(x, new(0.0)) }

type mean struct{ sum, n float64 }

// add takes a reading, if there is one, and returns the mean so far, if there is one.
func (m *mean) add(x *float64) *float64 {
	if x != nil {
		m.sum += *x
		m.n++
	}
	if m.n == 0 {
		return nil
	}
	return new(m.sum / m.n)
}
