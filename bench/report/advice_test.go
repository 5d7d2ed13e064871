package report

import (
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/results"
)

// runs returns a setting's repeats, one for each throughput.
func runs(strategy, ratio string, rates ...float64) (points []results.Point) {
	for i, rate := range rates {
		p := results.Point{
			Setting: results.Setting{Strategy: strategy, OffloadRatio: ratio, Load: "a load", Workers: 1, DeviceKVTokens: 4096},
			Repeat:  i, Completed: 8, OutputThroughput: rate, RatioReached: new(0.4),
			TPOT: &results.Latency{P50: 20}, E2EL: &results.Latency{Mean: 1000}, Time: &load.StepTime{DeviceBusy: 3, DeviceWaiting: 1, Workers: 2},
		}
		if strategy == gpuOnly {
			p.Workers, p.RatioReached = 0, new(0.0)
		}
		points = append(points, p)
	}
	return points
}

func with(points []results.Point, change func(*results.Point)) []results.Point {
	points = slices.Clone(points)
	for i := range points {
		change(&points[i])
	}
	return points
}

func sweep(device string, points ...[]results.Point) *results.File {
	return &results.File{
		FormatVersion: 1, Kind: results.KindSweep, Source: results.Measured, Model: "a model",
		Hardware: results.Hardware{Device: device, GPU: true}, Points: slices.Concat(points...),
	}
}

func plan(device string, points ...[]results.Point) *results.File {
	f := sweep(device, points...)
	f.Kind, f.Source = results.KindPlan, results.Predicted
	return f
}

func TestVerdicts(t *testing.T) {
	base, good := runs(gpuOnly, "0", 98, 100, 104), runs(auto, auto, 150, 140, 200)
	failing := func(p *results.Point) { p.Failed = 3 }
	unused := with(good, func(p *results.Point) { p.RatioReached = new(0.0) })
	for name, c := range map[string]struct {
		file            *results.File
		verdict, reason string
		gain            float64
	}{
		"a gain":         {sweep("A", base, good), offload, "1.50x (1.35x to 2.04x) the throughput of gpu-only, with 40%", 1.5},
		"a loss":         {sweep("A", base, runs(auto, auto, 70, 80)), noOffload, "0.75x", 0.75},
		"a small gain":   {sweep("A", runs(gpuOnly, "0", 100), runs(auto, auto, 104)), noOffload, "1.04x", 1.04},
		"one run":        {sweep("A", runs(gpuOnly, "0", 100), runs(auto, auto, 106)), offload, "no spread", 1.06},
		"overlap":        {sweep("A", base, runs(auto, auto, 103, 120, 130)), unclear, "too far apart", 1.2},
		"a noisy loss":   {sweep("A", base, runs(auto, auto, 60, 90, 130)), unclear, "too far apart", 0.9},
		"idle workers":   {sweep("A", base, unused), noOffload, "nothing to do", 1.5},
		"only cache":     {sweep("A", base, with(unused, func(p *results.Point) { p.CachedTokens = 64 })), offload, "0%", 1.5},
		"only streaming": {sweep("A", base, with(unused, func(p *results.Point) { p.Time = &load.StepTime{DeviceBusy: 1, Transfer: 1} })), offload, "", 1.5},
		"auto is enough": {sweep("A", base, good, runs("delayed", "1", 300)), offload, "The fastest is delayed (ratio 1, 1 worker), at 3.00x", 1.5},
		"latency": {
			sweep("A", base, with(runs(auto, auto, 100, 100), func(p *results.Point) { p.E2EL = &results.Latency{Mean: 500} })),
			offload, "end 2.00x sooner", 1,
		},
		"a crashed repeat":    {sweep("A", base, good, with(runs(auto, auto, 9000), func(p *results.Point) { p.Error = "x" })), unclear, "1 of its 4", 1.5},
		"a lossy repeat":      {sweep("A", base, with(runs(auto, auto, 9000), failing), good), unclear, "1 of its 4", 1.5},
		"fast by failing":     {sweep("A", base, with(good, failing)), noOffload, "fails 3", 0},
		"only workers fit":    {sweep("A", with(base, failing), runs(auto, auto, 50)), offload, "gpu-only fails 3 requests", 0},
		"both fail":           {sweep("A", with(base, failing), with(good, failing)), offload, "Both fail 3", 1.5},
		"another pool":        {sweep("A", with(base, func(p *results.Point) { p.DeviceKVTokens = 64 }), good), unknown, "no gpu-only run", 0},
		"another load":        {sweep("A", with(base, func(p *results.Point) { p.Load = "b" }), good), unknown, "no gpu-only run", 0},
		"a disturbed base":    {sweep("A", with(base, func(p *results.Point) { p.Interference = 2 }), good), unknown, "no gpu-only run", 0},
		"the stand-in":        {sweep("CPU stand-in for an A10", base, good), unknown, "nothing about any GPU", 0},
		"sockets not at hand": {plan("A", base, runs(auto, auto, 90), with(good, func(p *results.Point) { p.Workers = 4 })), noOffload, "fastest is auto (4 workers)", 0.9},
	} {
		a := mustReport(t, c.file).Answers[0]
		if a.Verdict != c.verdict || !strings.Contains(a.Reason, c.reason) || (a.Gain == nil) != (c.gain == 0) ||
			a.Gain != nil && !(math.Abs(*a.Gain-c.gain) < 1e-9) || (a.Flags != "") != (c.verdict == offload) {
			t.Errorf("%s: %+v", name, a)
		}
	}
}

func TestAGainNeverJoinsTwoFiles(t *testing.T) {
	base, good := runs(gpuOnly, "0", 100), runs(auto, auto, 150)
	for _, other := range []*results.File{plan("A", base), sweep("A", base)} {
		r := mustReport(t, sweep("A", good), other)
		if len(r.Answers) != 2 || r.Answers[0].Gain != nil || r.Answers[1].Gain != nil || r.Answers[0].Hardware == r.Answers[1].Hardware || r.charts["gain-1"] != "" {
			t.Errorf("%+v", r.Answers)
		}
	}
}

func TestInterferenceIsAgainstTheSameSettingAlone(t *testing.T) {
	beside := func(p *results.Point) { p.Interference, p.NeighbourSpeed = 4, new(0.6) }
	s := fromFile(sweep("A", runs(gpuOnly, "0", 100), runs(auto, "1", 200), with(runs(gpuOnly, "0", 90), beside), with(runs(auto, "1", 150), beside)))
	s.sort()
	var got []float64
	for _, c := range interferenceCharts(s) {
		for _, d := range c.body.(*scatter).dots {
			got = append(got, d.x.median, math.Round(d.y.median))
		}
	}
	if want := []float64{0, 10, 0.4, 25, 0, 40, 0.4, 40}; !slices.Equal(got, want) || len(s.questions()) != 1 {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestAnAnswerNamesSparseAttention(t *testing.T) {
	sparse := with(runs(auto, auto, 150, 150, 150), func(p *results.Point) { p.SparseTokens = 4096 })
	a := mustReport(t, sweep("A", runs(gpuOnly, auto, 100, 100, 100), sparse)).Answers[0]
	if !strings.Contains(a.Conditions, "sparse attention to 4096 tokens (lossy)") || !strings.Contains(a.Flags, "--sparse-attention-tokens 4096") {
		t.Errorf("%+v", a)
	}
}

func TestAServersDraftsAreNotCreditedToOffload(t *testing.T) {
	draft := func(p *results.Point) { p.Drafts = load.NewDrafts(10, 50, 40, nil) }
	base, good := runs(gpuOnly, "0", 100), with(runs(auto, auto, 200), draft)
	for name, c := range map[string]struct {
		kind    string
		base    []results.Point
		verdict string
	}{
		"only one server drafts":             {kindServe, base, unclear},
		"both do":                            {kindServe, with(base, draft), offload},
		"a sweep, where only self can do so": {results.KindSweep, base, offload},
	} {
		s := fromFile(sweep("A", c.base, good))
		s.Kind = c.kind
		s.sort()
		if a := s.groups[0].answer(); a.Verdict != c.verdict {
			t.Errorf("%s: %+v", name, a)
		}
	}
}
