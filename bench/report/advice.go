package report

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/bench/results"
)

// The values of Answer.Verdict.
const (
	offload   = "offload"
	noOffload = "do not offload"
	unclear   = "unclear"
	unknown   = "no answer"
)

// Answer says whether to offload under one load, with one pool.
type Answer struct {
	Source     string   `json:"source"`
	Hardware   string   `json:"hardware"`
	Model      string   `json:"model"`
	Conditions string   `json:"conditions"`
	Verdict    string   `json:"verdict"`
	Reason     string   `json:"reason"`
	Gain       *float64 `json:"gain"`                  // of the best setting that offloads
	Ratio      *float64 `json:"offload_ratio_reached"` // likewise
	Flags      string   `json:"flags,omitempty"`       // if the verdict is to offload
}

// Headline is the gain and the share offloaded, where the verdict is to offload.
func (a Answer) Headline() string {
	if a.Verdict != offload || a.Gain == nil {
		return ""
	} else if a.Ratio == nil || *a.Ratio == 0 {
		return factor(*a.Gain)
	}
	return factor(*a.Gain) + " at " + percent(*a.Ratio)
}

// candidates returns the rows that offload. A plan's are those with the workers that it was given,
// which come first: the others ask what more or fewer sockets would do.
func (g *group) candidates() (rows []*row) {
	for _, r := range g.rows {
		if r.Strategy != gpuOnly && (g.Kind != results.KindPlan || len(rows) == 0 || r.Workers == rows[0].Workers) {
			rows = append(rows, r)
		}
	}
	return rows
}

// fastest returns nil if no row has figures.
func fastest(rows []*row) (best *row) {
	for _, r := range rows {
		if r.beats(best) {
			best = r
		}
	}
	return best
}

// sooner is how many times sooner than gpu-only's a row's requests end. Where they
// arrive no faster than they are served, throughput cannot show a gain, but this can.
func (r *row) sooner() spread { return r.group.base.endToEnd().over(r.endToEnd()) }

// edge returns the ratio by which a row is worth its workers, which is unknown if it is not.
func (r *row) edge() spread {
	switch gain := r.gain(); {
	case gain.median >= results.Worthwhile:
		return gain
	case gain.median > 1/results.Worthwhile && r.sooner().median >= results.WorthwhileSooner:
		return r.sooner()
	}
	return spread{}
}

// servesMore says that a row completes requests that gpu-only fails.
func (r *row) servesMore() bool {
	return r.usable() && r.group.base.usable() && r.failed < r.group.base.failed
}

// idle says that a row's workers neither attended, nor streamed KV, nor added cache hits.
func (r *row) idle() bool {
	const least = 0.005
	cached := func(one run) *float64 { return new(float64(one.CachedTokens)) }
	streams := r.over(func(one run) *float64 {
		if one.Time == nil {
			return nil
		}
		return new(one.Time.Transfer - least*one.Time.DeviceBusy)
	}).median > 0
	return r.reached().known() && r.reached().median < least && !streams && r.over(cached).median <= r.group.base.over(cached).median
}

// proven says that a row's offloading pays in every repeat.
func (r *row) proven() bool { return r.steady() && (r.servesMore() || r.edge().low > 1 && !r.idle()) }

// choice returns the row to advise on, or nil. Of those that pay, it prefers
// auto at its own ratio, which alone follows the load and keeps to a latency target.
func (g *group) choice() *row {
	all := g.candidates()
	only := func(keep func(*row) bool) *row {
		return fastest(slices.DeleteFunc(slices.Clone(all), func(r *row) bool { return !keep(r) }))
	}
	own, best := func(r *row) bool { return r.Strategy == auto && !r.fixedRatio() }, fastest(all)
	return cmp.Or(only(func(r *row) bool { return own(r) && r.proven() }), only((*row).proven),
		only(func(r *row) bool { return own(r) && r.against(best).median >= 0.995 }), best) // a tie goes to auto
}

func (g *group) answer() Answer {
	a := Answer{Source: g.Source, Hardware: g.label, Model: g.Model, Conditions: g.conditions(), Verdict: unknown}
	r := g.choice()
	switch {
	case g.standIn:
		a.Reason = "The stand-in driver runs on a CPU, so its figures say nothing about any GPU."
	case r == nil:
		a.Reason = "No run that offloads has figures."
		if base := g.base; base.usable() {
			a.Reason += " gpu-only gives " + number(base.rate().median) + " tokens/s."
		}
	case !g.base.usable():
		a.Reason = fmt.Sprintf("%s gives %s tokens/s, but no gpu-only run with this load and pool has figures.", r.name(), number(r.rate().median))
	default:
		a.Verdict, a.Reason = r.judge()
		a.Reason = join(" ", a.Reason, g.otherwise(r))
		if gain := r.gain(); gain.known() {
			a.Gain = &gain.median
		}
		if reached := r.reached(); reached.known() {
			a.Ratio = &reached.median
		}
		a.Flags = when(a.Verdict == offload, r.flags())
	}
	return a
}

// judge compares a row that has figures with a baseline that has them.
func (r *row) judge() (verdict, reason string) {
	base, gain := r.group.base, r.gain()
	if !gain.known() {
		reason = fmt.Sprintf("gpu-only fails %s, and %s fails %d.", count(base.failed, "request"), r.name(), r.failed)
	} else {
		reason = fmt.Sprintf("%s gives %s the throughput of gpu-only", r.name(), gain.show(factor))
		if reached := r.reached(); reached.known() && r.Strategy != "stream" { // which attends on the device
			reason += ", with " + percent(reached.median) + " of attention on workers"
		}
		if slower := r.tpot().over(base.tpot()); slower.known() {
			reason += ", and " + factor(slower.median) + " the TPOT"
		}
		reason = join(" ", reason+".", when(r.edge().known() && gain.median < results.Worthwhile, "Requests end "+r.sooner().show(factor).String()+" sooner."),
			when(r.failed > 0, "Both fail "+count(r.failed, "request")+"."))
	}
	switch {
	case r.proven() && !r.servesMore() && r.group.Kind == kindServe && r.drafted() && !base.drafted(): // its flags are unknown, so they may be drafts that need no worker
		return unclear, reason + " But only it had drafts, which may be what gained: start both servers with --speculative-config none."
	case r.proven():
		return offload, reason + when(!r.group.predicted() && min(len(r.counted), len(base.counted)) == 1, " One run shows no spread: repeat it.")
	case r.idle() && !r.servesMore():
		return noOffload, "At best, " + reason + " Its workers had nothing to do" + when(r.edge().known(), ", so offloading did not make that difference") + "."
	case gain.high < results.Worthwhile && !r.edge().known() && !r.servesMore():
		return noOffload, "At best, " + reason
	case !r.steady():
		return unclear, fmt.Sprintf("%s But %d of its %d runs failed or were cut short.", reason, len(r.runs)-len(r.counted), len(r.runs))
	}
	return unclear, reason + " The repeats are too far apart to tell: run more, or longer ones."
}

// otherwise names a setting that is clearly faster than the chosen one, and those that were never settled.
func (g *group) otherwise(chosen *row) (text string) {
	if r := fastest(g.rows); r.proven() && r.against(chosen).median >= results.Worthwhile {
		text = fmt.Sprintf("The fastest is %s, at %s.", r.name(), r.gain().show(factor))
	}
	open := 0
	for _, r := range g.candidates() {
		if !r.usable() && !slices.ContainsFunc(r.runs, func(one run) bool { return one.atMost != nil && *one.atMost < results.Worthwhile }) {
			open++
		}
	}
	return join(" ", text, when(open > 0, "No figures for "+count(open, "other setting")+"."))
}

// questions returns the groups that a summary speaks of. One with interference is among them only if it has no quiet twin.
func (s *system) questions() (groups []*group) {
	type key struct {
		load string
		pool int
	}
	quiet, noisy := map[key]bool{}, map[key]bool{}
	for _, g := range s.groups {
		if k := (key{g.load, g.pool}); len(g.candidates()) > 0 {
			quiet[k], noisy[k] = quiet[k] || g.threads == 0, noisy[k] || g.threads > 0
		}
	}
	for _, g := range s.groups {
		if k := (key{g.load, g.pool}); (g.threads == 0) == (quiet[k] || !noisy[k]) {
			groups = append(groups, g)
		}
	}
	return groups
}
