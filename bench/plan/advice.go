package plan

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/dustin/go-humanize/english"

	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/step"
)

// Advice is what a plan concludes.
type Advice struct {
	Offload bool     `json:"offload"`
	Verdict string   `json:"verdict"`
	Flags   []string `json:"flags"` // for `nearkv serve`

	WeightBytes         int64 `json:"weight_bytes"`
	ActiveWeightBytes   int64 `json:"active_weight_bytes,omitempty"` // with experts: what one token reads
	NCPUMoE             int   `json:"n_cpu_moe,omitempty"`           // the layers whose experts are on the host
	DeviceWeightBytes   int64 `json:"device_weight_bytes,omitempty"` // if there are any
	HostWeightBytes     int64 `json:"host_weight_bytes,omitempty"`   // with the copy that is streamed
	KVBytesPerToken     int64 `json:"kv_bytes_per_token"`
	WorkerBytesPerToken int64 `json:"worker_kv_bytes_per_token"`
	StateBytes          int64 `json:"state_bytes,omitempty"` // of one recurrent state
	States              int   `json:"states,omitempty"`      // that a --gpu holds
	DeviceKVTokens      int   `json:"device_kv_tokens"`
	WorkerKVTokens      int   `json:"worker_kv_tokens"`
	TypicalTokens       int   `json:"mean_request_tokens"`

	BottleneckWithout string `json:"bottleneck_without_offload"`
	BottleneckWith    string `json:"bottleneck_with_offload,omitempty"`

	Sockets      []Rung `json:"sockets,omitempty"`
	Cores        []Rung `json:"cores,omitempty"`
	SocketsWorth int    `json:"sockets_worth_having,omitempty"`
	CoresWorth   int    `json:"cores_worth_having,omitempty"` // for each worker
}

// Rung is what auto gives with some number of sockets or cores.
type Rung struct {
	Count      int      `json:"count"`
	Throughput float64  `json:"output_throughput"`
	Gain       *float64 `json:"gain"`
}

// gain is nil unless both runs completed every request.
func (r *run) gain(baseline *run) *float64 {
	if r.Failed+baseline.Failed > 0 {
		return nil
	}
	return new(r.OutputThroughput / baseline.OutputThroughput)
}

func (p *planner) advise(layout *step.Layout, strategies, sockets, cores []*run) Advice {
	baseline := strategies[0]
	a := Advice{
		WeightBytes: p.hardware.weightBytes, DeviceKVTokens: p.hardware.pool, BottleneckWithout: p.bottleneck(baseline),
		ActiveWeightBytes: p.hardware.activeBytes, KVBytesPerToken: layout.OnDevice().TokenBytes(), WorkerBytesPerToken: layout.TokenBytes(),
		StateBytes: p.hardware.stateBytes, States: p.hardware.states.States,
	}
	if split := p.hardware.split; split.Mixtures > 0 {
		a.NCPUMoE, a.DeviceWeightBytes, a.HostWeightBytes = split.Layers, split.DeviceBytes, split.HostMemoryBytes()
	}
	for _, h := range p.hardware.Hosts {
		a.WorkerKVTokens += layout.PoolTokens(int(h.KVBytes / layout.PageBytes()))
	}
	for _, r := range baseline.requests {
		a.TypicalTokens += r.InputTokens + r.OutputTokens
	}
	a.TypicalTokens /= len(baseline.requests)
	a.Sockets, a.SocketsWorth = ladder(sockets, baseline, func(r *run) int { return r.workers })
	a.Cores, a.CoresWorth = ladder(cores, baseline, func(r *run) int { return cmp.Or(r.cores, p.hardware.cores) })
	if len(strategies) == 1 {
		a.Verdict, a.Flags = "Only gpu-only was predicted.", p.flags(baseline)
		return a
	}
	best := choose(strategies[1:], baseline)
	a.BottleneckWith = p.bottleneck(best)
	a.Offload, a.Verdict = verdict(best, baseline)
	if rate := p.cfg.AcceptanceRate; rate != nil {
		a.Verdict += fmt.Sprintf(" That assumes an acceptance rate of %v.", *rate)
	}
	if a.Offload {
		a.Flags = p.flags(best)
		return a
	}
	a.Flags = p.flags(baseline)
	if len(sockets) > 0 {
		if more := sockets[slices.IndexFunc(sockets, func(r *run) bool { return r.workers == a.SocketsWorth })]; more.workers > best.workers && pays(more, baseline) {
			a.Verdict += fmt.Sprintf(" With %d sockets it would pay.", more.workers)
		} else {
			a.SocketsWorth = 0
		}
	}
	a.CoresWorth = 0
	return a
}

// sooner returns how many times sooner a run's requests end, in the mean. When
// requests arrive no faster than they are served, throughput cannot show a gain, but this can.
func sooner(r, baseline *run) float64 { return baseline.E2EL.Mean / r.E2EL.Mean }

func pays(r, baseline *run) bool {
	gain := r.gain(baseline)
	if gain == nil {
		return r.Failed < baseline.Failed
	}
	return *gain >= results.Worthwhile || *gain > 1/results.Worthwhile && sooner(r, baseline) >= results.WorthwhileSooner
}

// choose takes auto if that pays, since it alone keeps to the latency target and falls back; or else the fastest.
func choose(runs []*run, baseline *run) *run {
	if i := slices.IndexFunc(runs, func(r *run) bool { return r.strategy == step.Auto.String() }); i >= 0 && pays(runs[i], baseline) {
		return runs[i]
	}
	return slices.MaxFunc(runs, func(a, b *run) int {
		return cmp.Or(b.Failed-a.Failed, cmp.Compare(a.OutputThroughput, b.OutputThroughput))
	})
}

func verdict(best, baseline *run) (offload bool, text string) {
	requests, gain := len(baseline.requests), best.gain(baseline)
	offload = pays(best, baseline)
	switch {
	case gain == nil && offload:
		text = fmt.Sprintf("Offload: the device alone cannot hold %d of the %d requests, and with workers %s too long.", baseline.Failed, requests, english.Plural(best.Failed, "remains", "remain"))
	case gain == nil:
		text = fmt.Sprintf("Do not offload to these workers: %d of the %d requests still %s not fit. Give them more --kv-memory.", best.Failed, requests, english.PluralWord(best.Failed, "does", "do"))
	case !offload:
		text = fmt.Sprintf("Do not offload: the best strategy, %s, is predicted to give %.2fx the throughput of gpu-only.", best.strategy, *gain)
	case *gain < results.Worthwhile:
		text = fmt.Sprintf("Offload, for latency: the load sets the throughput, but with %s requests are predicted to end %.1fx sooner.", best.strategy, sooner(best, baseline))
	default:
		text = fmt.Sprintf("Offload: %s is predicted to give %.2fx the throughput of gpu-only", best.strategy, *gain)
		if best.TPOT != nil && best.RatioReached != nil {
			text += fmt.Sprintf(", with %.0f%% of attention on workers, at %.1fx the time per token", 100**best.RatioReached, best.TPOT.Mean/baseline.TPOT.Mean)
		}
		text += "."
	}
	return offload, text
}

// ladder returns the least count that is about as good as any.
func ladder(runs []*run, baseline *run, count func(*run) int) (rungs []Rung, worth int) {
	for _, r := range runs {
		rungs = append(rungs, Rung{count(r), r.OutputThroughput, r.gain(baseline)})
		better := func(other *run) bool {
			return other.Failed < r.Failed || other.Failed == r.Failed && (other.OutputThroughput > results.Worthwhile*r.OutputThroughput || pays(other, r))
		}
		if worth == 0 && !slices.ContainsFunc(runs, better) {
			worth = count(r)
		}
	}
	if worth == 0 && len(runs) > 0 {
		worth = count(runs[len(runs)-1])
	}
	return rungs, worth
}

func (p *planner) bottleneck(r *run) string {
	if r.Time == nil {
		return "KV memory: no request fits"
	}
	t, running := r.Time, int(math.Round(r.running))
	switch steps := t.DeviceBusy + t.DeviceWaiting + t.DeviceIdle; {
	case t.Experts > 0.5*steps:
		return fmt.Sprintf("the host's experts, for which the device waits %.0f%% of the time", 100*t.Experts/steps)
	case r.queued < 0.25 && r.load.MaxConcurrency > 0:
		return fmt.Sprintf("the load: its %s room in the KV pools", english.Plural(r.load.MaxConcurrency, "user leaves", "users leave"))
	case r.queued < 0.25 && steps < 0.9*r.Seconds:
		return fmt.Sprintf("the load: the device is idle %.0f%% of the time", 100*(1-steps/r.Seconds))
	case t.DeviceIdle > 0.2*steps:
		return fmt.Sprintf("the host: the device idles between steps for %.0f%% of the time", 100*t.DeviceIdle/steps)
	case p.lacksStates(r):
		return fmt.Sprintf("the device's memory for recurrent states: %s at once, while others wait; a smaller --device-kv-tokens leaves them more",
			english.Plural(running, "request runs", "requests run"))
	case r.workersFull > 0.5:
		return "the workers' KV memory, which is full"
	case r.workers > 0 && t.Transfer > max(t.Workers/float64(r.workers), 0.25*steps):
		return fmt.Sprintf("the link to the workers, which takes %.0f%% of the time", 100*min(1, t.Transfer/steps))
	case r.workers > 0 && (t.Workers/float64(r.workers) > 0.6*steps || t.DeviceWaiting-t.Experts > 0.2*steps):
		return fmt.Sprintf("the workers' attention: they are busy %.0f%% of the time, and the device waits %.0f%%", 100*t.Workers/float64(r.workers)/steps, 100*t.DeviceWaiting/steps)
	case r.workers == 0 && r.queued >= 0.25 && r.running < 0.5*float64(cmp.Or(p.cfg.MaxNumSeqs, 256)) && r.running*p.hardware.layout.Held(meanTokens(r)) > 0.5*float64(p.hardware.pool):
		return fmt.Sprintf("the device's KV pool: %s at once, while others wait", english.Plural(running, "request runs", "requests run"))
	}
	return fmt.Sprintf("the device's own speed, with %s running at once", english.Plural(running, "request", "requests"))
}

// lacksStates reports whether requests wait while nearly as many run as have room for their recurrent states.
func (p *planner) lacksStates(r *run) bool {
	most := p.hardware.states.Sequences
	return most > 0 && most < cmp.Or(p.cfg.MaxNumSeqs, 256) && r.queued >= 0.25 && r.running > 0.8*float64(most)
}

func meanTokens(r *run) float64 { return float64(r.InputTokens+r.OutputTokens) / float64(r.Completed) }

// flags returns those of `nearkv serve` that give a run's setting.
func (p *planner) flags(r *run) []string {
	flags := []string{"--strategy", r.strategy, "--workers", "none"}
	add := func(flag, value string) {
		if value != "" && value != "0" && value != "auto" {
			flags = append(flags, flag, value)
		}
	}
	if r.workers > 0 {
		flags[3] = strconv.Itoa(r.workers)
		if p.cfg.LinkBandwidth > 0 || p.cfg.LinkLatency > 0 {
			flags[3] = "NAME:7070" // they are on other hosts
		} else {
			add("--kv-memory", fmt.Sprintf("%dMiB", max(1, p.hardware.Hosts[0].KVBytes>>20)))
		}
		add("--offload-ratio", r.ratio)
		add("--delay-depth", strconv.Itoa(p.cfg.DelayDepth))
	}
	add("--n-cpu-moe", strconv.Itoa(p.hardware.split.Layers+p.hardware.calibratedLayers))
	add("--stream-experts", p.cfg.StreamExperts)
	add("--quantization", p.cfg.Quantization)
	add("--kv-cache-dtype", p.kvCacheDType(r))
	add("--sparse-attention-tokens", strconv.Itoa(p.sparseTokens(r)))
	if r.strategy == step.Auto.String() {
		add("--tpot-slo", p.cfg.TPOTSLO)
	}
	add("--device-kv-tokens", strconv.Itoa(p.cfg.DeviceKVTokens))
	add("--gpu-memory-utilization", strconv.FormatFloat(p.hardware.utilization, 'g', -1, 64))
	add("--max-num-seqs", strconv.Itoa(p.cfg.MaxNumSeqs))
	add("--max-num-batched-tokens", strconv.Itoa(p.cfg.MaxNumBatchedTokens))
	if r.SpeculativeConfig != noSpeculation || r.strategy == step.Auto.String() && r.ratio == "auto" { // which alone speculates by default
		add("--speculative-config", r.SpeculativeConfig)
	}
	return flags
}
