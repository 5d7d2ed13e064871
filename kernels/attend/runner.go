package attend

import (
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kvstore"
)

// Phase is one parallel stage of a layer's attention.
type Phase uint8

// The phases, in order, and their number.
const (
	Append Phase = iota
	Prepare
	Score
	Choose
	Attend
	Merge
	Weigh
	Phases
)

// Runner computes attention over one arena.
type Runner struct {
	set      *kernels.Set
	layout   *step.Layout
	arena    *kvstore.Arena
	groups   []group
	queries  []step.Query // with one group's spans
	partials []float32

	weighLimit   int // see EnableWeights
	weighedPages int
	weights      []float32
	sums         []kernels.RunningSum
	factors      [][]shareFactor   // [thread][head]
	choosers     []kernels.Chooser // [thread]
}

// group is what the layers of a cache group share.
type group struct {
	plan
	scratch   []*kernels.Attention // [thread]
	summaries []*kernels.Summaries // likewise, if the shape has SparseTokens
}

// Call is one phase of one layer.
type Call struct {
	Phase    Phase
	Layer    int
	QKV, Out step.Rows
	Pages    []uint16 // if set, these stand in for the layer's pages in the arena
}

// NewRunner returns a runner for the given number of threads.
func NewRunner(set *kernels.Set, layout *step.Layout, arena *kvstore.Arena, threads int) *Runner {
	r := &Runner{set: set, layout: layout, arena: arena, groups: make([]group, len(layout.Groups))}
	for range threads {
		r.choosers = append(r.choosers, kernels.Chooser{Set: set})
		r.factors = append(r.factors, make([]shareFactor, layout.Max(func(s *step.Shape) int { return s.Heads })))
	}
	for i := range r.groups {
		for range threads {
			r.groups[i].scratch = append(r.groups[i].scratch, set.NewAttention(&layout.Groups[i].Shape))
			if shape := &layout.Groups[i].Shape; shape.SparseTokens > 0 {
				r.groups[i].summaries = append(r.groups[i].summaries, set.NewSummaries(shape))
			}
		}
		if arena != nil {
			r.groups[i].sharing.labels = make([]label, arena.Pages())
		}
	}
	return r
}

// Plan prepares a step. No task may be running, and the queries' spans must stay
// unchanged until the step's last task has ended.
func (r *Runner) Plan(queries []step.Query) {
	r.queries = append(r.queries[:0], queries...)
	r.planWeights(queries)
	for i := range r.groups {
		g, shape := &r.groups[i], &r.layout.Groups[i].Shape
		for j := range queries {
			r.queries[j].Spans = step.InGroup(queries[j].Spans, i)
			r.queries[j].Resident = step.InGroup(queries[j].Resident, i)
		}
		g.build(shape, r.queries, len(g.scratch))
		if size := g.partials * shape.PartialCols(); size > len(r.partials) {
			r.partials = make([]float32, 2*size)
		}
	}
	r.placeSums()
}

// Tasks returns the number of tasks in a call.
func (r *Runner) Tasks(call *Call) int {
	if call.Phase == Append && !r.layout.Stores(call.Layer) {
		return 0
	}
	p := &r.groups[r.layout.GroupOf(call.Layer)]
	return [Phases]int{
		Append: len(p.appends), Prepare: len(p.scorers), Score: len(p.scorings), Choose: len(p.choices), Attend: len(p.pieces), Merge: len(p.merges), Weigh: len(p.weighings),
	}[call.Phase]
}

// Run runs one task of a call.
func (r *Runner) Run(call *Call, task, thread int) {
	p, shape := &r.groups[r.layout.GroupOf(call.Layer)], r.layout.Shape(call.Layer)
	partials := step.Packed(r.partials, shape.PartialCols())
	pages := call.Pages
	if pages == nil {
		pages = r.arena.Layer(call.Layer)
	}
	switch call.Phase {
	case Append:
		if race.Enabled {
			poison(shape, pages, &p.appends[task])
		}
		p.scratch[thread].Append(pages, &p.appends[task], call.QKV)
		if p.summaries != nil {
			p.summaries[thread].Update(pages, &p.appends[task])
		}
	case Prepare:
		p.choices[task*shape.KVHeads].prepare(p.summaries[thread], pages, call.QKV)
	case Score:
		p.scorings[task].run(p.summaries[thread], pages)
	case Choose:
		p.choices[task].run(shape, &r.choosers[thread])
	case Attend:
		piece := &p.pieces[task]
		out := call.Out.From(piece.Row)
		if piece.partial != direct {
			out = partials.From(piece.partial)
		}
		next := task + len(p.scratch) // threads take turns
		if next < len(p.pieces) && p.pieces[next].gather == nil {
			p.scratch[thread].Expect(&p.pieces[next].Piece)
		}
		p.scratch[thread].Trace(p.traces[piece.firstTrace:piece.endTrace])
		p.scratch[thread].AttendRows(out, pages, &piece.Piece, call.QKV, piece.gather)
	case Weigh:
		p.weigh(shape, task, call.Out, r.factors[thread])
	default:
		for _, f := range p.merges[task] {
			r.set.Merge(shape, call.Out.Row(f.row), partials.Row(f.partial))
		}
	}
}

// poison fills with NaN the pages in which a sequence has stored nothing yet, so
// that reading what a page's last owner left there cannot pass for an answer.
func poison(shape *step.Shape, pages []uint16, piece *step.Piece) {
	const nan = 0x7f7f // in fp16, and twice in FP8
	size := shape.BlockElems()
	for _, span := range piece.Spans {
		for _, page := range span.Pages[min(len(span.Pages), step.PagesFor(max(0, piece.Position-span.First))):] {
			blocks := pages[int(page)*shape.PageStride()+piece.KVHead*size:][:piece.KVHeads*size]
			for i := range blocks {
				blocks[i] = nan
			}
		}
	}
}
