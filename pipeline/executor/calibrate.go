package executor

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	// Larger batches are extrapolated once a step takes this long, which bounds a calibration to a few seconds.
	slowStep = 400 * time.Millisecond
	// calibrationBytes is the KV, over all layers, that a step reads: more than a CPU's caches.
	calibrationBytes     = 256 << 20
	calibrationContext   = 1024
	calibrationRows      = 64 // of a prefill chunk
	calibrationSequences = 16 // whose recurrent states a step moves
	// negligible stands for a cost that is lost in the noise. The filter can raise a small cost, but not a zero.
	negligible = 0.02
)

// Calibrate times a few steps of each kind. It overwrites pages, so it must run before any is in use.
func (e *Executor) Calibrate(devicePages step.PageID) (step.Costs, error) {
	c := calibration{Executor: e, layers: float64(e.setup.Layout.Layers())}
	table := step.Costs{Device: make([]float64, step.DeviceDense, step.DeviceDense+32)}
	dense, expertShares := c.dense()
	table.Device = append(table.Device, dense...)
	if e.experts != nil {
		table.Experts = expertShares
	}
	d := table.Device
	d[step.DeviceSample] = negligible * d[step.DeviceDense] / 8

	defer e.skipHostExperts()() // whose noise would drown the rest
	if e.setup.States > 0 {
		d[step.DeviceSample] += c.stateTime()
	}

	// A device's attention is what a step takes beyond the same step without any.
	beyond := func(plan *step.Plan) float64 {
		with := c.busy(plan)
		for i := range plan.Chunks {
			plan.Chunks[i].Spans = nil
		}
		return max(with-c.busy(plan), negligible*with) / c.layers
	}
	plan, work := c.attention(step.Device, int(devicePages), false)
	d[step.DeviceToken] = beyond(plan) / work.Tokens
	plan, work = c.attention(step.Device, int(devicePages), true)
	d[step.DevicePair] = beyond(plan) / work.Pairs

	e.setRings(false)
	for _, r := range e.remotes {
		w, link := r.measure()
		table.Workers = append(table.Workers, w)
		table.Links = append(table.Links, link)
	}
	if len(e.remotes) > 0 {
		c.handOffs(&table)
		pages := min(min(int(devicePages), e.remotes[0].Pages())/len(e.setup.Layout.Groups), e.RoundPages(), step.PagesFor(calibrationContext))
		d[step.DeviceCopy], d[step.DevicePage] = line(c.fetch(1), c.fetch(pages), pages)
	}
	for _, r := range e.remotes {
		c.err = cmp.Or(c.err, r.Err())
	}
	e.Rest()
	table.Device = positive(d)
	return table, c.err
}

// line returns the fixed cost of some work and that of each item, from its time with one item and with n.
func line(one, many float64, n int) (fixed, each float64) {
	each = many / 2
	if n > 1 {
		each = max(many-one, negligible*many) / float64(n-1)
	}
	return max(one-each, negligible*one), each
}

// positive makes up for a clock that is too coarse for a tiny model.
func positive(costs []float64) []float64 {
	for i := range costs {
		costs[i] = max(costs[i], 1e-15)
	}
	return costs
}

// Rates returns a calibration as a simulated device and its workers take it.
func Rates(table step.Costs) (device step.Rates, workers []step.Rates) {
	d := table.Device
	for i, w := range table.Workers {
		workers = append(workers, step.Rates{
			Call: w[step.WorkerCall], Token: w[step.WorkerToken], Pair: w[step.WorkerPair], Page: w[step.WorkerPage], LinkCall: table.Links[i][step.LinkCall], LinkByte: table.Links[i][step.LinkByte],
		})
	}
	return step.Rates{
		Token: d[step.DeviceToken], Pair: d[step.DevicePair], Page: d[step.DevicePage], Dense: d[step.DeviceDense:],
		HandOff: d[step.DeviceHandOff], HandOffByte: d[step.DeviceHandOffByte], Copy: d[step.DeviceCopy],
	}, workers
}

// Accepts reports whether a saved calibration has the form that Calibrate gives.
func (e *Executor) Accepts(table step.Costs) bool {
	valid := func(lists [][]float64, count, units int) bool {
		return len(lists) == count && !slices.ContainsFunc(lists, func(costs []float64) bool { return len(costs) != units || slices.Min(costs) <= 0 })
	}
	if e.experts != nil && len(table.Experts) != e.knots() {
		return false
	}
	return valid([][]float64{table.Device}, 1, step.DeviceDense+e.knots()) && valid(table.Workers, len(e.remotes), step.WorkerUnits) && valid(table.Links, len(e.remotes), step.LinkUnits)
}

// knots returns the number of powers of two up to the first above any step's rows.
func (e *Executor) knots() int { return bits.Len(uint(e.setup.MaxRows+e.setup.MaxSampled)) + 1 }

type calibration struct {
	*Executor
	layers float64
	err    error

	// These are of the run that busy last chose.
	first       step.WorkerReport // of the first worker
	expertShare float64           // of its time
}

// busy returns the device's time in a plan's fastest run. The first one faults KV memory in, which
// in a virtual machine can take many times as long as the step.
func (c *calibration) busy(plan *step.Plan) float64 {
	var best, busy time.Duration
	touchesKV := len(plan.Moves) > 0 || len(plan.Chunks[0].Spans) > 0
	for run, spent := 0, time.Duration(0); run < 3 && (spent < slowStep/2 || run == 1 && touchesKV) && c.err == nil; run++ {
		var report *step.Report
		report, c.err = c.Run(plan)
		if c.err != nil {
			break
		}
		spent += report.Elapsed
		if run == 0 || report.Elapsed < best {
			best, busy = report.Elapsed, report.Elapsed-report.Waited
			c.expertShare = report.Experts.Seconds() / max(1, busy).Seconds()
			if len(report.Workers) > 0 {
				c.first = report.Workers[0]
			}
		}
	}
	return busy.Seconds()
}

// stateTime returns what its recurrent state adds to a row that decodes. Those are the rows that are sampled.
func (c *calibration) stateTime() float64 {
	rows := min(calibrationSequences, c.setup.States, c.setup.MaxSampled)
	plan := c.densePlan(rows, rows)
	without := c.busy(plan)
	for i := range plan.Chunks {
		plan.Chunks[i].States.To = step.StateID(i + 1)
	}
	c.busy(plan) // which leaves states that can be read
	for i := range plan.Chunks {
		plan.Chunks[i].States.From = step.StateID(i + 1)
	}
	return max(0, c.busy(plan)-without) / float64(rows)
}

// handOffs times the device's part in a hand-off, of the kind that it now makes. A link is so
// far timed from the host, so each also gets what a GPU adds to the first: the bus, or a wait and a launch.
func (c *calibration) handOffs(table *step.Costs) {
	// The stages run without their dense layers, whose noise would drown a hand-off.
	whole := c.model.Stages
	defer func() { c.model.Stages = whole }()
	c.model.Stages = slices.Clone(whole)
	for i := range whole {
		c.model.Stages[i].Blocks = nil
	}

	handOff := func(rows int) float64 {
		plan := c.densePlan(rows, 0)
		if c.autonomous != nil { // only a step that decodes is a graph
			plan = c.densePlan(rows, rows)
		}
		plan.Strategy = step.Serial
		without := c.busy(plan)
		for i := range plan.Chunks {
			plan.Chunks[i].Spans = c.Spans(1, 0, 1)
			plan.Chunks[i].Position = min(step.PageTokens, c.setup.MaxContext-1)
		}
		with := c.busy(plan)
		return max(with-without, negligible*with) / c.layers
	}
	rows := min(calibrationRows, c.setup.MaxSampled)
	many := handOff(rows)
	fixed, perRow := line(handOff(1), many, rows)
	table.Device[step.DeviceHandOff], table.Device[step.DeviceHandOffByte] = fixed, perRow/c.setup.Layout.Mean((*step.Shape).RowBytes)

	if c.autonomous != nil && c.first.LinkCalls > 0 {
		added := max(0, c.first.Link.Seconds()/float64(c.first.LinkCalls)-table.Links[0][step.LinkCall])
		for _, link := range table.Links {
			link[step.LinkCall] += added
		}
	}
}

// fetch returns the device's time, in one layer, to take so many pages from a worker.
func (c *calibration) fetch(pages int) float64 {
	plan := &step.Plan{}
	for _, from := range c.Spans(1, 0, pages) {
		plan.Moves = append(plan.Moves, step.Move{From: from, To: step.Span{Group: from.Group, Pages: from.Pages}})
	}
	return c.busy(plan) / c.layers / c.setup.Layout.StoredShare() // readers copy nothing
}

// dense returns the time of the dense layers at 1, 2, 4... rows, up to more than a step can have, and the share of each
// that is experts on the host. Streaming those takes hardly longer for more rows, so that is never extrapolated.
func (c *calibration) dense() (times, expertShares []float64) {
	times, expertShares = make([]float64, c.knots()), make([]float64, c.knots())
	for i := range times {
		switch rows := 1 << i; {
		case i > 0 && (rows > c.setup.MaxRows || times[i-1] > slowStep.Seconds() && !c.setup.StreamsExperts(rows)):
			times[i] = 2 * times[i-1]
			if i > 1 {
				times[i] = max(times[i-1], min(times[i], 3*times[i-1]-2*times[i-2]))
			}
		default:
			// Twice the rows cannot take much more than twice the time. If they do, a library was loading its kernels.
			times[i] = c.denseTime(rows)
			if i == 0 || times[i] > 2.5*times[i-1] {
				times[i] = min(times[i], c.denseTime(rows))
			}
		}
		expertShares[i] = c.expertShare
	}
	return times, expertShares
}

func (c *calibration) denseTime(rows int) float64 {
	if rows <= c.setup.MaxSampled {
		return c.busy(c.densePlan(rows, rows)) / (1 + c.setup.HeadShare)
	}
	return c.busy(c.densePlan(rows, 0))
}

// attention returns a step that attends over a place's first pages, in decode or in prefill.
func (e *Executor) attention(place step.Place, pages int, prefill bool) (*step.Plan, step.Reads) {
	layout := e.setup.Layout
	pages = max(1, min(pages, int(calibrationBytes/layout.PageBytes()))/len(layout.Groups)) // for each group
	context := min(calibrationContext, e.setup.MaxContext, pages*step.PageTokens)
	rows, chunks := 1, min(pages/step.PagesFor(context), e.setup.MaxSampled, 8)
	if prefill {
		rows, chunks = min(calibrationRows, context, e.setup.MaxRows), 1
	}
	if place != step.Device {
		layout = e.workerLayout
	}
	plan, work := &step.Plan{Strategy: step.Serial}, step.Reads{}
	for i := range chunks {
		spans := e.Spans(place, i, step.PagesFor(context))
		plan.Chunks = append(plan.Chunks, step.Chunk{Position: context - rows, Tokens: e.variedTokens(i*rows, rows), Spans: spans, Decodes: !prefill})
		for j := range spans {
			work.Add(layout, &spans[j], context-rows, rows, !prefill)
		}
	}
	return plan, work
}

// Spans returns so many pages in each group, for the nth sequence of a place in which no page is in use.
func (e *Executor) Spans(place step.Place, n, pages int) (spans []step.Span) {
	groups := len(e.setup.Layout.Groups)
	for group := range groups {
		spans = append(spans, step.Span{Place: place, Group: int32(group), Pages: appendRange[step.PageID](nil, (n*groups+group)*pages, pages)})
	}
	return spans
}
