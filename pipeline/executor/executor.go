package executor

import (
	"time"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/pipeline/timeline"
)

// Executor runs plans, in order.
type Executor struct {
	setup      *step.Setup
	device     device.Device
	autonomous device.Autonomous // the device, if it is one
	model      *model.Model
	now        func() time.Duration
	remotes    []*remote    // [place-1]
	experts    *HostExperts // nil if all are on the device
	follower   Follower     // may be nil

	workerLayout *step.Layout

	subBatches [step.SubBatches]subBatch
	delayed    delayedRows
	transfers  transfers
	rings      bool   // the device hands off by itself
	runTask    func() // runs the latest step's next host task; bound once, so that queueing it allocates nothing

	latest, earlier *flight          // the step that was launched last, and the one before
	lastEnd         time.Duration    // of a step, by the device's clock
	resting         bool             // there has been no work since then
	timeline        *timeline.Writer // may be nil; a track for each place
}

// New returns an executor that times its steps by now, unless the device has a clock of its own.
func New(setup *step.Setup, dev device.Device, m *model.Model, now func() time.Duration) *Executor {
	e := &Executor{setup: setup, workerLayout: setup.WorkerLayout(), device: dev, model: m, now: now, latest: &flight{}, earlier: &flight{}, resting: true}
	e.autonomous, _ = dev.(device.Autonomous)
	for i := range e.subBatches {
		e.subBatches[i] = subBatch{SubBatch: m.SubBatches[i], executor: e, index: i}
	}
	e.transfers.init(e)
	e.runTask = func() { e.latest.tasks.runNext() }
	return e
}

// Trace has every later step written to a timeline.
func (e *Executor) Trace(w *timeline.Writer) {
	e.timeline = w
	for place := range len(e.remotes) + 1 {
		w.Track(place, step.Place(place).String())
	}
}

// Bind ties the device to the calling goroutine until it calls unbind, if that makes steps cheaper.
func (e *Executor) Bind() (unbind func()) {
	if d, ok := e.device.(interface{ Bind() func() }); ok {
		return d.Bind()
	}
	return func() {}
}

// Parked reports whether delayed rows are under way. They advance only when a plan runs, even an empty one.
func (e *Executor) Parked() bool { return e.delayed.parked }

// Rest says that there is no work, so the time until the next step is not reported as idle.
func (e *Executor) Rest() { e.resting = true }

// Lent says that the device has done other work since the last step, which is not to be reported as idle time.
func (e *Executor) Lent(took time.Duration) { e.lastEnd += took }

// Run launches a step and finishes it. No other may be running.
func (e *Executor) Run(plan *step.Plan) (*step.Report, error) {
	if err := e.Launch(plan); err != nil {
		return nil, err
	}
	return e.Finish()
}

// Unattended reports whether the step that was launched last runs to its end without the host.
// Only then is anything gained by launching the next before finishing it.
func (e *Executor) Unattended() bool { return e.latest.unattended }

// Launch starts a step. One other may be unfinished, and feed it tokens. Unless the step
// is Unattended, the plan must not change until it is finished. An error means that the device is unusable.
func (e *Executor) Launch(plan *step.Plan) error {
	if e.earlier.state != finished {
		panic("executor: a third step was launched before the first was finished")
	}
	if !e.latest.unattended || plan.Probe {
		if err := e.land(e.latest); err != nil {
			return err
		}
	}
	e.earlier, e.latest = e.latest, e.earlier
	f := e.latest
	f.reset(plan, len(e.remotes))
	for _, r := range e.remotes {
		r.SuspendSpin(plan.Stalled)
	}
	if plan.Probe {
		e.setRings(false)
		e.probe(plan.Stalled)
	}
	e.setRings(e.CannotRing() == nil)
	f.unattended = e.autonomous != nil
	f.start = e.moment()
	if err := e.queue(plan); err != nil {
		return err
	}
	f.end, f.event = e.moment(), e.device.Record()
	return f.err
}

// queue queues a plan's work, and lists its results.
func (e *Executor) queue(plan *step.Plan) error {
	f, first, second := e.latest, &e.subBatches[0], &e.subBatches[1]
	first.layOut(plan)
	delays := plan.Strategy == step.Delayed && !first.empty()
	if e.delayed.parked && !delays {
		if err := e.drainDelayed(); err != nil {
			return err
		}
	}
	if !e.delayed.parked {
		second.layOut(plan)
	}
	e.transfers.begin(plan, first)
	if delays {
		if err := e.runDelayed(); err != nil {
			return err
		}
	} else {
		e.runAlternating(plan.Strategy == step.Serial)
	}
	e.transfers.end()
	err := e.follow(first)
	if err == nil && !e.delayed.parked {
		err = e.follow(second)
	}
	if err != nil {
		return err
	}
	f.weighs = first.weighs() || second.weighs() && !e.delayed.parked
	f.unattended = f.unattended && !f.weighs

	f.addChunks(first, step.Done)
	f.report.Parked = e.delayed.parked
	if e.delayed.parked {
		f.addChunks(second, step.Parked)
	} else {
		f.addChunks(second, step.Done)
	}
	for _, move := range plan.Moves {
		f.report.Results = append(f.report.Results, step.Result{Sequence: move.Sequence})
		f.dependOn(move.From.Place)
		f.dependOn(move.To.Place)
	}
	return nil
}

// Finish waits for the oldest unfinished step. Its report is valid until the Launch after the next.
func (e *Executor) Finish() (*step.Report, error) {
	f := e.earlier
	if f.state == finished {
		f = e.latest
	}
	if f.state == finished {
		panic("executor: no step is running")
	}
	if err := e.land(f); err != nil {
		return nil, err
	}
	f.state = finished
	return &f.report, nil
}

// runAlternating alternates between the sub-batches, so that each one's workers attend while
// the device runs the other. It waits for nothing itself: the whole step is queued at once.
func (e *Executor) runAlternating(serial bool) {
	for i := range e.subBatches {
		if s := &e.subBatches[i]; !s.empty() {
			s.begin()
		}
	}
	for n, stage := range e.model.Stages {
		for i := range e.subBatches {
			if s := &e.subBatches[i]; !s.empty() {
				if n > 0 {
					s.collect()
				}
				s.advance(stage, serial)
			}
			if i == 0 && stage.Attention != nil {
				e.transfers.run(stage.Attention.Layer)
			}
		}
	}
}
