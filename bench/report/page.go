package report

import (
	"cmp"
	_ "embed"
	"fmt"
	"html/template"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/bench/results"
)

// The page opens with so many of a section's charts, and of a measured system's answers. The rest unfold.
const openCharts, openAnswers = 2, 5

//go:embed page.html
var pageText string

// page is what the template shows.
type page struct {
	Systems             []systemView
	Sections            []section
	Failures, Warnings  []problem
	Skipped             []Skipped
	Measured, Predicted int // runs
}

// Runs says how many runs the page is made from.
func (p *page) Runs() string {
	return cmp.Or(join(" and ", when(p.Measured > 0, count(p.Measured, "measured run")), when(p.Predicted > 0, count(p.Predicted, "predicted run"))), "no runs")
}

type section struct {
	open            int // charts
	ID, Title, Text string
	Lacks, Command  string // what to do for a chart, if there is none
	Charts          []template.HTML
}

func (s section) Open() []template.HTML   { return s.Charts[:min(len(s.Charts), s.open)] }
func (s section) Folded() []template.HTML { return s.Charts[len(s.Open()):] }

type systemView struct {
	open                    int // answers
	Heading, Source         string
	Answers                 []Answer
	Facts                   [][2]string
	Notes, Figures          []string
	Tables                  []table
	Settings                int
	Neighbour, Cost, Energy bool // whether the tables have these columns
}

func (v systemView) Open() []Answer   { return v.Answers[:min(len(v.Answers), v.open)] }
func (v systemView) Folded() []Answer { return v.Answers[len(v.Open()):] }

// Columns counts a line's figures, and its name, runs and failures.
func (v systemView) Columns() int { return len(v.Tables[0].Lines[0].Figures) + 3 }

// Tally counts the verdicts that are folded away.
func (v systemView) Tally() string {
	var parts []string
	for _, same := range split(v.Folded(), func(a Answer) string { return a.Verdict }) {
		parts = append(parts, fmt.Sprint(same[0].Verdict, ": ", len(same)))
	}
	return strings.Join(parts, ", ")
}

type table struct {
	Conditions string
	Lines      []line
}

type line struct {
	Name, Runs, Failed string
	Troubled           bool
	Figures            []figure
}

type problem struct{ Heading, Source, Setting, Text string }

func sections(systems []*system) []section {
	each := func(of func(*system) []*chart) (charts []*chart) {
		// Systems take turns, so that each has a chart among those that are open.
		rank := map[*chart]int{}
		for _, s := range systems {
			for i, c := range of(s) {
				rank[c] = i
				charts = append(charts, c)
			}
		}
		slices.SortStableFunc(charts, func(a, b *chart) int { return rank[a] - rank[b] })
		return charts
	}
	var all []section
	add := func(charts []*chart, s section) {
		s.open = cmp.Or(s.open, openCharts)
		for _, c := range charts {
			s.Charts = append(s.Charts, template.HTML(c.svg())) // it has escaped its text
		}
		all = append(all, s)
	}
	add(each(speedCharts), section{
		open: 2 * openCharts, ID: "speed", Title: "Throughput and speed", Text: "More users raise throughput and slow each user down. Up and to the right is better.",
		Lacks: "No run has a time per output token. Measure some loads:", Command: "nearkv bench sweep MODEL --max-concurrency 1,4,16,64 --out results",
	})
	add(each(gainCharts), section{
		open: 2 * openCharts, ID: "gain", Title: "Gain", Text: "Throughput over that of gpu-only with the same load and KV pool, against the offload ratio that a run really reached.",
		Lacks: "No run that offloads has a gpu-only run to compare with. Measure both:", Command: "nearkv bench sweep MODEL --offload-ratio 0.25,0.5,1,auto --out results",
	})
	add(each(interferenceCharts), section{
		ID: "interference", Title: "Interference", Text: "Workers share the host's cores and memory bandwidth with any other job on it. Lower is better.",
		Lacks: "No run had another job beside it. Measure with and without one:", Command: "nearkv bench sweep MODEL --offload-ratio 0.25,0.5,1 --interference 0,4 --out results",
	})
	add(each(timeCharts), section{
		ID: "time", Title: "Time in a step", Text: "Offloading pays while the workers' time hides under the device's. What does not hide shows as waiting, and so does idle time between steps.",
		Lacks: "No run recorded its steps' times. A sweep does:", Command: "nearkv bench sweep MODEL --out results",
	})
	add(sideBySide.charts(systems), section{
		ID: "gpus", Title: "GPUs side by side", Text: "One model and load on each device: gpu-only, and the setting that the summary names.",
		Lacks:   "No two inputs have the same model and load. Measure or predict another device with the same load flags, and name both results:",
		Command: "nearkv plan MODEL --gpu l4 --out l4.json",
	})
	add(costs.charts(systems), section{
		ID: "cost", Title: "Cost", Text: "At the prices that were given for this report.",
		Lacks: "No device with figures has a price. Give dollars an hour:", Command: "nearkv bench report PATH --price DEVICE=1.25 --host-price 0.50",
	})
	add(energies.charts(systems), section{
		ID: "energy", Title: "Energy", Text: "From the power that the GPU reported during each run.",
		Lacks: "No run recorded a GPU's power. That takes a sweep on an NVIDIA GPU, by a nearkv built with cgo:", Command: "nearkv bench sweep MODEL --out results -- --device cuda",
	})
	return all
}

func newPage(systems []*system, skipped []Skipped) *page {
	p := &page{Sections: sections(systems), Skipped: skipped}
	for _, s := range systems {
		p.Systems = append(p.Systems, s.view())
		if s.predicted() {
			p.Predicted += len(s.runs)
		} else {
			p.Measured += len(s.runs)
		}
		for _, fault := range s.faults {
			p.Failures = append(p.Failures, problem{s.heading(), s.Source, "", fault})
		}
		for _, g := range s.groups {
			for _, r := range g.rows {
				p.addProblems(r)
			}
		}
	}
	return p
}

// addProblems lists each cause once, with the number of a row's runs that had it.
func (p *page) addProblems(r *row) {
	var failures, warnings []string
	for _, one := range r.runs {
		text := join("; ", one.Error, when(one.Failed > 0, fmt.Sprintf("%d of %d requests failed", one.Failed, one.Failed+one.Completed)))
		if text == "" {
			warnings = append(warnings, one.Warnings...)
		} else {
			failures = append(failures, join("; ", append([]string{text}, one.Warnings...)...))
		}
	}
	for to, texts := range map[*[]problem][]string{&p.Failures: failures, &p.Warnings: warnings} {
		for _, same := range split(texts, func(text string) string { return text }) {
			text := same[0] + when(len(r.runs) > 1, fmt.Sprintf(" (in %d of %d runs)", len(same), len(r.runs)))
			*to = append(*to, problem{r.group.heading(), r.group.Source, r.name() + "; " + r.group.conditions(), text})
		}
	}
}

func (s *system) view() systemView {
	const missing = "not recorded"
	h := s.Hardware
	_, covers := s.hourly()
	v := systemView{Heading: s.heading(), Source: s.Source, Notes: s.Notes, Figures: s.figures, Cost: covers != "", open: openAnswers}
	if s.predicted() {
		v.open = 1
	}
	v.Neighbour = slices.ContainsFunc(s.runs, func(r run) bool { return r.NeighbourSpeed != nil })
	v.Energy = h.GPU && slices.ContainsFunc(s.runs, func(r run) bool { return r.PowerWatts != nil })
	v.Facts = slices.DeleteFunc([][2]string{
		{"Device", join(", ", cmp.Or(when(!s.standIn, h.Backend), h.Device), s.DType, s.Quantization, when(h.DeviceCPUs != "", "on CPUs "+h.DeviceCPUs))},
		{"Host", cmp.Or(join(" of ", when(h.HostCores > 0, count(h.HostCores, "core")), h.HostCPU), missing)},
		{"Commit", cmp.Or(s.Commit, missing) + when(s.Modified, ", with changes")},
		{"Command", cmp.Or(results.Shell(s.Command), missing)},
		{"Date", cmp.Or(s.Date, missing)},
		{"Price", covers},
		{"Read from", strings.Join(s.paths, ", ") + " (" + s.Kind + ")"},
	}, func(fact [2]string) bool { return fact[1] == "" })
	for _, g := range s.questions() {
		v.Answers = append(v.Answers, g.answer())
	}
	for _, g := range s.groups {
		t := table{Conditions: g.conditions()}
		for _, r := range g.rows {
			t.Lines = append(t.Lines, r.line(&v))
		}
		v.Tables = append(v.Tables, t)
		v.Settings += len(g.rows)
	}
	return v
}

func (r *row) line(v *systemView) line {
	pool := func(tokens func(run) int) figure {
		return r.over(func(one run) *float64 {
			if tokens(one) <= 0 {
				return nil
			}
			return new(float64(tokens(one)))
		}).show(func(x float64) string { return whole(int(x)) })
	}
	l := line{
		Name: r.name(), Runs: when(!r.steady(), fmt.Sprint(len(r.counted), " of ")) + fmt.Sprint(len(r.runs)),
		Failed: when(r.usable(), whole(r.failed)), Troubled: !r.steady() || r.failed > 0,
		Figures: []figure{
			r.rate().show(number), r.gain().show(factor), r.reached().show(percent), r.ttft().show(number), r.tpot().show(number),
			pool(func(one run) int { return one.DeviceCapacityTokens }), pool(func(one run) int { return one.WorkerKVTokens }),
		},
	}
	if v.Neighbour {
		l.Figures = append(l.Figures, r.neighbour().show(percent))
	}
	if v.Cost {
		l.Figures = append(l.Figures, r.cost().show(number))
	}
	if v.Energy {
		l.Figures = append(l.Figures, r.energy().show(number))
	}
	return l
}
