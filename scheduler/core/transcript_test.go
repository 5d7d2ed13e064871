package core

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
)

var update = flag.Bool("update", false, "rewrite the transcripts")

// A transcript is commands, each on a line that starts with "> ", followed by
// what the core did. Lines that start with "#" are comments.
//
//	pools DEVICE WORKER...   [ratio=R] [rows=N] [seqs=N] [cache=on] [windows=W,W] [states=N]: a new core, with pools in pages
//	want N [flex=only] [swaps=no] [saves=no] [bypass=yes] [reuse=stay|fetch|recompute]: the controller's advice; without it, workers take the overflow
//	submit NAME prompt=N out=N [like=NAME shared=N] [salt=S] [tool=yes] [priority=N] [flex=yes] [guide=yes]: it starts with so many tokens of an earlier one
//	plan                     make a plan, and leave it running
//	ahead                    make another while that runs, if the core allows it
//	commit [park=NAME] [fail=NAME] [stop=NAME]: the oldest that runs
//	step [n=N]               plan and commit N times, showing the last plan
//	lose WORKER, drain WORKER, join WORKER PAGES, slow WORKER (to a third), await yes|no
//	cancel NAME, stats, cache, reset
func TestTranscripts(t *testing.T) {
	files, _ := filepath.Glob("testdata/*.txt")
	if len(files) == 0 {
		t.Fatal("no transcripts")
	}
	for _, file := range files {
		want, err := os.ReadFile(file)
		must(t, err)
		var tr transcript
		for line := range strings.Lines(string(want)) {
			if command, ok := strings.CutPrefix(line, "> "); ok {
				tr.out.WriteString(line)
				tr.run(strings.Fields(command))
			} else if line == "\n" || line[0] == '#' {
				tr.out.WriteString(line)
			}
		}
		if got := tr.out.String(); *update {
			must(t, os.WriteFile(file, []byte(got), 0o644))
		} else if got != string(want) {
			t.Errorf("%s changed; run with -update to see a diff:\n%s", file, got)
		}
	}
}

type transcript struct {
	out       strings.Builder
	core      *Core
	names     []string     // [SequenceID-1]
	sequences []*Sequence  // likewise
	pending   []step.Chunk // a move is one without tokens
	ahead     []step.Chunk // likewise, in the plan after that
	stops     string       // the request whose sink stops it at its next token
}

func (tr *transcript) printf(format string, args ...any) { fmt.Fprintf(&tr.out, format+"\n", args...) }

func (tr *transcript) run(words []string) {
	options := map[string]string{"rows": "512", "seqs": "8", "n": "1", "windows": "0"}
	var args []string
	for _, word := range words[1:] {
		if key, value, ok := strings.Cut(word, "="); ok {
			options[key] = value
		} else {
			args = append(args, word)
		}
	}
	number := func(text string) int { n, _ := strconv.Atoi(text); return n }
	worker := func() step.Place { return step.Place(number(args[0][1:]) + 1) }
	switch words[0] {
	case "pools":
		var pages []int
		for _, arg := range args {
			pages = append(pages, number(arg))
		}
		mode := ByRatio
		ratio, err := strconv.ParseFloat(options["ratio"], 64)
		if err != nil {
			mode = ByOverflow
		}
		var windows []int
		for window := range strings.SplitSeq(options["windows"], ",") {
			windows = append(windows, number(window))
		}
		tr.core = New(Config{Layout: withWindows(windows...), States: number(options["states"]), MaxSeqs: number(options["seqs"]), MaxRows: number(options["rows"]), Mode: mode, Ratio: ratio, Caches: options["cache"] == "on", Relays: true}, pages)
		tr.names, tr.sequences, tr.pending, tr.ahead = nil, nil, nil, nil
		tr.core.Advisor = &fixedAdvisor{swaps: true, saves: true}
	case "want":
		reuse := map[string]step.Reuse{"fetch": step.Fetch, "recompute": step.Recompute}[options["reuse"]]
		tr.core.Advisor = &fixedAdvisor{wanted: number(args[0]), flexOnly: options["flex"] == "only", swaps: options["swaps"] != "no", saves: options["saves"] != "no", reuse: reuse, bypasses: options["bypass"] == "yes"}
		if tr.core.Mode == ByOverflow {
			tr.core.Mode = ByQuota
		}
	case "submit":
		tr.names = append(tr.names, args[0])
		prompt := slices.Repeat([]step.Token{step.Token(len(tr.names))}, number(options["prompt"]))
		if like := slices.Index(tr.names, options["like"]); like >= 0 {
			copy(prompt, tr.sequences[like].tokens[:number(options["shared"])])
		}
		toolCalls := []step.Token{1} // which the first prompt has, but no answer
		if options["tool"] == "yes" {
			toolCalls[0] = 0
		}
		priority, flex := number(options["priority"]), options["flex"] == "yes"
		var guide step.Guide
		if options["guide"] == "yes" {
			guide = readyGuide{}
		}
		id := tr.core.Submit(&step.Request{Prompt: prompt, Guide: guide, Priority: priority, Flex: flex, CacheSalt: options["salt"], ToolCalls: toolCalls, Sink: sinkFuncs{
			emit: func(step.Token) bool { return tr.stops == args[0] },
			finishFunc: func(reason step.Finish, err error) {
				tr.printf("%s", strings.TrimSuffix(fmt.Sprintf("%s: ends, %v: %v", args[0], reason, err), ": <nil>"))
			},
		}}, len(prompt)+number(options["out"]))
		tr.sequences = append(tr.sequences, tr.core.queue.index.all[id])
	case "plan":
		tr.pending = append(tr.pending, tr.plan(true, false)...)
	case "ahead":
		if tr.core.MayPlanAhead() {
			tr.ahead = tr.plan(true, true)
		} else {
			tr.printf("not until the commit")
		}
	case "commit":
		tr.commit(options)
	case "step":
		for left := number(options["n"]); left > 0; left-- {
			tr.pending = append(tr.pending, tr.plan(left == 1, false)...)
			tr.commit(options)
		}
	case "cancel":
		tr.core.Cancel(step.SequenceID(slices.Index(tr.names, args[0]) + 1))
	case "lose":
		tr.core.Lose(worker())
	case "join":
		tr.core.Join(worker(), number(args[1]))
	case "drain":
		tr.printf("drained: %v", tr.core.Drain(worker()))
	case "slow":
		tr.core.Advisor.(*fixedAdvisor).slow = worker()
	case "await":
		tr.core.AwaitsWorkers = args[0] == "yes"
	case "reset":
		tr.core.ResetCache()
	case "cache":
		s := tr.core.Stats()
		tr.printf("cached pages %d + %d, active %d + %d; %d of %d tokens hit", s.Device.CachedPages, s.Workers.CachedPages,
			s.Device.ActivePages, s.Workers.ActivePages, s.CacheHits, s.CacheQueries)
	case "stats":
		s := tr.core.Stats()
		tr.printf("running %d, waiting %d, preemptions %d; active pages %d + %d; tokens read %d + %d", s.Running, s.Waiting, s.Preemptions,
			s.Device.ActivePages, s.Workers.ActivePages, s.Device.AttendedTokens, s.Workers.AttendedTokens)
	default:
		panic("unknown command " + words[0])
	}
	tr.core.audit()
}

func (tr *transcript) plan(show, ahead bool) (pending []step.Chunk) {
	plan := planStep(tr.core, ahead)
	for _, save := range plan.Saves {
		tr.printf("saves x%d to %v", len(save.To.Pages), save.To.Place)
	}
	for _, move := range plan.Moves {
		pending = append(pending, step.Chunk{Sequence: move.Sequence})
		tr.printf("%s: moves x%d from %v to %v", tr.names[move.Sequence-1], len(move.To.Pages), move.From.Place, move.To.Place)
	}
	for _, chunk := range plan.Chunks {
		pending = append(pending, chunk)
		var places []string
		for _, span := range chunk.Spans {
			places = append(places, fmt.Sprintf("%v x%d", span.Place, len(span.Pages)))
			if window := tr.core.Layout.Groups[span.Group].Window; window > 0 {
				places[len(places)-1] += fmt.Sprintf(" from %d in window %d", span.First, window)
			}
		}
		if s := chunk.States; s.To != 0 {
			places = append(places, fmt.Sprintf("state %d to %d", s.From, s.To))
		}
		if s := chunk.States; s.Snapshot != 0 {
			places = append(places, fmt.Sprintf("snapshot %d at %d", s.Snapshot, chunk.Position+int(s.SnapshotRows)))
		}
		if chunk.Fed {
			places = append(places, "fed from "+tr.names[tr.pending[chunk.Source].Sequence-1])
		}
		if show {
			tr.printf("%s: tokens %d..%d on %s", tr.names[chunk.Sequence-1], chunk.Position, chunk.Position+len(chunk.Tokens)-1, strings.Join(places, ", "))
		}
	}
	return pending
}

func (tr *transcript) commit(options map[string]string) {
	var results []step.Result
	tr.pending = slices.DeleteFunc(tr.pending, func(chunk step.Chunk) bool {
		result := step.Result{Sequence: chunk.Sequence}
		switch name := tr.names[chunk.Sequence-1]; {
		case name == options["park"]:
			result.Outcome = step.Parked
		case name == options["fail"]:
			result.Outcome = step.Failed
		case chunk.Sampling != nil:
			result.Sample = &step.Sample{}
		}
		results = append(results, result)
		return result.Outcome != step.Parked
	})
	tr.pending, tr.ahead, tr.stops = append(tr.pending, tr.ahead...), nil, options["stop"]
	tr.core.Commit(results)
}

// fixedAdvisor is a controller that has made up its mind.
type fixedAdvisor struct {
	wanted       int
	flexOnly     bool
	bypasses     bool
	swaps, saves bool
	slow         step.Place
	reuse        step.Reuse
	skips        func() bool // an offloaded chunk
}

func (a *fixedAdvisor) Swaps(int, step.Place) bool { return a.swaps }

func (a *fixedAdvisor) Attending(worker step.Place, _, tokens float64) float64 {
	if worker == a.slow {
		return 3 * tokens
	}
	return tokens
}

func (a *fixedAdvisor) Bypasses(step.Waiter) (float64, bool) { return 0, a.bypasses }

func (a *fixedAdvisor) Saves(*step.Work) bool { return a.saves }

func (a *fixedAdvisor) Reuse(h step.Hit) (step.Reuse, float64) {
	switch {
	case !h.MayFetch:
		return step.Stay, 0
	case !h.MayStay && a.reuse == step.Stay:
		return step.Fetch, 0
	}
	return a.reuse, 0
}

// nextPlan takes a core to its next plan, as its fixedAdvisor would have it, if it has one.
func nextPlan(c *Core) *step.Plan { return planStep(c, false) }

func planStep(c *Core, ahead bool) *step.Plan {
	a, ok := c.Advisor.(*fixedAdvisor)
	if !ok {
		a = &fixedAdvisor{}
	}
	work := c.Schedule(step.Advice{Demand: c.Demand(), Quota: step.Quota{Sequences: a.wanted, FlexOnly: a.flexOnly}}, ahead)
	var decision step.Decision
	for i := 0; a.skips != nil && i < len(work.Chunks); i++ {
		decision.Assignments = append(decision.Assignments, step.RunsFirst)
		if work.Chunks[i].Offloaded() && a.skips() {
			decision.Assignments[i] = step.SitsOut
		}
	}
	return c.Plan(&decision)
}

type readyGuide struct{}

func (readyGuide) Steer(*step.Sampling) (bool, error) { return true, nil }

func (readyGuide) SteerDraft([]step.Token, *step.Sampling) bool { return true }

// sinkFuncs is a sink that may stop its request.
type sinkFuncs struct {
	emit func(step.Token) (stop bool)
	finishFunc
}

func (s sinkFuncs) Emit(sample *step.Sample, _ bool) bool { return s.emit(sample.Token) }

// finishFunc is a sink that ignores tokens.
type finishFunc func(step.Finish, error)

func (finishFunc) Emit(*step.Sample, bool) bool           { return false }
func (f finishFunc) Finish(reason step.Finish, err error) { f(reason, err) }
