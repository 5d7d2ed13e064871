package controller

import (
	"math"
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// defaultTPOTSteps is how many gpu-only steps a token may take, unless the user gives a time.
const defaultTPOTSteps = 3

// Controller decides how each step runs, and how many sequences belong on workers.
type Controller struct {
	workerLayout *step.Layout
	setup        *step.Setup
	costs        *costs

	advice     step.Advice
	forecast   forecast
	baseline   baseline
	trial      trial
	credit     saveCredit
	delayed    delayedRows
	bypassed   float64 // seconds that requests which bypassed the queue have cost, less bypassShare of the time since
	wait       draftWait
	sinceTimed time.Duration // since the workers were last timed, by their work or by a probe

	workspace
}

// delayedRows describes the rows that a delayed step leaves parked at some layer, to go on in the next.
type delayedRows struct {
	parked bool
	exempt bool  // they miss the latency target, which only flex rows may
	load   *load // its second sub-batch is theirs
}

// workspace is memory that queries reuse, so that they do not allocate. A decision lasts until the one after the next, and the rest for one query.
type workspace struct {
	decision, earlier *Decision
	chunks            []step.Chunk // of the work that is being decided
	candidates        []int        // those of them that decode on workers, most overdue first
	dealt             []int        // [candidate]: its sub-batch, as bestAsymmetric dealt them
	base, away        *load        // the step without its candidates; those alone
	halves            *load        // the whole step, as symmetric runs it

	draft, scratch        *load
	bestOne, bestTwo      *load // that bestAsymmetric has found, with so many sub-batches
	tried, chosen         drafting
	yields                []float64 // [n]: the tokens expected of the first n candidates
	unsorted, keys, ranks []int
	rows                  []float64    // [worker]
	lines                 [][2]float64 // [worker]: its time without rows, and for each
}

// Decision is a step.Decision, with what the controller needs to learn from that step.
type Decision struct {
	step.Decision
	// Awaited says that the next decision has to know how this one went: it would
	// otherwise repeat a probe or a check, or count on rows that are parked no more.
	Awaited bool

	load                    *load
	prefillRows, decodeRows float64 // in the work, whether they run or sit out
	hasCandidates           bool    // some of the latter are on workers
	fewOnDevice             bool    // nearly all are, so that no check can time the device alone
	transfers               bool    // it moves KV, or reads a prompt that is on a worker
	offloads                bool    // it transfers, or some row decodes with KV from a worker. Saves do not count
	exempt                  bool    // its delayed rows miss the latency target

	drafts     bool // some chunk has a part in speculation
	speculated speculated

	earnedSeconds, saveSeconds float64 // what it adds to the credit for saves, and takes from it
	bypassSeconds              float64 // the cost of the requests that bypass the queue in it
}

// New returns a controller that starts from a calibration.
func New(setup *step.Setup, table step.Costs) *Controller {
	c := &Controller{setup: setup, workerLayout: setup.WorkerLayout(), costs: newCosts(setup, table), baseline: baseline{checkEvery: firstCheck}}
	c.decision, c.earlier = &Decision{}, &Decision{}
	c.sizeLoads()
	return c
}

func (c *Controller) sizeLoads() {
	n := len(c.costs.workers)
	for _, l := range []**load{&c.delayed.load, &c.decision.load, &c.earlier.load, &c.base, &c.away, &c.halves, &c.draft, &c.scratch, &c.bestOne, &c.bestTwo, &c.tried.load, &c.chosen.load} {
		*l = newLoad(c.setup.Layout, n)
		(*l).workerLayout = c.workerLayout
	}
	c.rows, c.lines = make([]float64, n), make([][2]float64, n)
}

// Join takes what MeasureWorker gave for the worker that now has a place. No step may be running, and no rows parked.
func (c *Controller) Join(place step.Place, table step.Costs) {
	c.costs.setWorker(int(place-1), table.Workers[0], table.Links[0])
	c.sizeLoads()
	c.forecast.goodFor = 0
}

// Leave stops counting a place's worker, and forgets that it was waiting for its cores, which no probe could now disprove.
func (c *Controller) Leave(place step.Place) {
	c.costs.stalls[place-1], c.costs.vacant[place-1] = stall{}, true
	c.forecast.goodFor = 0
}

// Observe learns from a step that has run as it was decided. The next may have been decided since.
func (c *Controller) Observe(d *Decision, report *step.Report) {
	elapsed := report.Elapsed.Seconds()
	c.judge(d, report)
	c.costs.observe(d.load, d.Strategy, report)
	c.baseline.observe(d)
	c.wait.observe(d, report)
	c.bypassed = max(0, c.bypassed+d.bypassSeconds-bypassShare*elapsed)
	c.credit = c.credit.plus(d.earnedSeconds).plus(-d.saveSeconds).plus(saveShare * elapsed)

	if d.Strategy != step.Delayed || !c.delayed.parked {
		c.delayed.load.set(d.load)
		c.delayed.exempt = d.exempt
	}
	c.delayed.parked = report.Parked

	c.sinceTimed += report.Elapsed
	if d.Probe || !d.Stalled && slices.ContainsFunc(report.Workers, func(w step.WorkerReport) bool { return w.Calls > 0 }) {
		c.sinceTimed = 0
	}
}

// latencyLimit returns the most seconds between two tokens, given the length of gpu-only's step.
func (c *Controller) latencyLimit(gpuOnly float64) float64 {
	switch c.setup.TPOT {
	case step.NoTPOT:
		return math.Inf(1)
	case 0:
		return defaultTPOTSteps * gpuOnly
	}
	return c.setup.TPOT.Seconds()
}

// prefillTime returns the dense time of a row in a full step.
func (c *Controller) prefillTime() float64 {
	return c.costs.dense(float64(c.setup.MaxRows)) / float64(c.setup.MaxRows)
}

// resize returns n elements of any value, in the same memory if they fit.
func resize[T any](s []T, n int) []T { return slices.Grow(s[:0], n)[:n] }
