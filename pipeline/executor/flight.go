package executor

import (
	"time"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// flight is what the executor keeps of a step from its launch to its finish. Its slices keep their memory.
type flight struct {
	state      flightState
	unattended bool
	copies     bool // pages, to or from workers
	weighs     bool // pages, whose weights are read when it has ended
	strategy   step.Strategy
	rows       int
	start, end moment
	event      device.Event
	err        error // of a wait in the middle of the launch

	report       step.Report
	samples      []step.Sample // backs those of the results
	draws        []draw        // [chunk of the plan]
	dependencies []dependency
	calls        []call // that the device waits for by itself, and that are not accounted for yet
	mixes        []hostMix
	tasks        hostTasks
}

type flightState uint8

const (
	finished flightState = iota
	running
	landed // the device has come to its end, and its report is complete
)

// draw is where a chunk's token is: among its batch's sampled rows on the device, and later on the host.
type draw struct {
	batch, sampled int32
	sample         *step.Sample
}

// dependency is a result that fails if a worker is lost.
type dependency struct {
	result int32
	place  step.Place
}

// moment is a time by the host's clock or, on an autonomous device, a reading of that one's.
type moment struct {
	host  time.Duration
	stamp device.Stamp
}

func (e *Executor) moment() moment {
	if e.autonomous != nil {
		return moment{stamp: e.autonomous.Stamp()}
	}
	return moment{host: e.now()}
}

func (f *flight) reset(plan *step.Plan, workers int) {
	*f = flight{
		state: running, strategy: plan.Strategy, copies: len(plan.Moves)+len(plan.Saves)+len(plan.Fetches) > 0,
		report:  step.Report{Results: f.report.Results[:0], Workers: resize(f.report.Workers, workers)},
		samples: f.samples[:0], draws: resize(f.draws, len(plan.Chunks)), dependencies: f.dependencies[:0], calls: f.calls[:0], mixes: f.mixes[:0],
		tasks: hostTasks{list: f.tasks.list[:0]},
	}
	clear(f.report.Workers)
}

// newSamples returns room for a batch's samples. Any that it gave before stay where they are.
func (f *flight) newSamples(n int) []step.Sample {
	if len(f.samples)+n > cap(f.samples) {
		f.samples = make([]step.Sample, 0, 2*(len(f.samples)+n))
	}
	f.samples = f.samples[:len(f.samples)+n]
	room := f.samples[len(f.samples)-n:]
	clear(room)
	return room
}

// addChunks lists the results of a sub-batch.
func (f *flight) addChunks(s *subBatch, outcome step.Outcome) {
	f.rows += len(s.batch.Tokens)
	var sampled int
	for i, chunk := range s.chunks {
		f.report.Results = append(f.report.Results, step.Result{})
		result := &f.report.Results[len(f.report.Results)-1]
		*result = step.Result{Sequence: chunk.Sequence, Outcome: outcome}
		if outcome != step.Done {
			continue
		}
		result.Scores = s.batch.Samples[sampled:][:len(chunk.Given)]
		sampled += chunk.Sampled()
		if chunk.Sampling != nil {
			result.Sample, result.Draws = &s.batch.Samples[sampled-1-chunk.Drafted()], s.batch.Samples[sampled-chunk.Drafted():sampled]
		}
		if i < len(s.sources) {
			f.draws[s.sources[i]] = draw{int32(s.index), int32(sampled - 1), result.Sample}
		}
		for j := range chunk.Spans {
			if span := &chunk.Spans[j]; chunk.Reaches(span) {
				f.dependOn(span.Place)
			}
		}
	}
}

// dependOn has the last result fail if a place is lost.
func (f *flight) dependOn(place step.Place) {
	if place != step.Device {
		f.dependencies = append(f.dependencies, dependency{int32(len(f.report.Results) - 1), place})
	}
}

// land waits for a step that is running, and completes its report.
func (e *Executor) land(f *flight) error {
	if f.state != running {
		return nil
	}
	if err := e.device.Wait(f.event); err != nil {
		return err
	}
	f.state = landed
	start, end := f.start.host, e.now()
	var toHost time.Duration // from the device's clock
	if e.autonomous != nil {
		start = e.autonomous.Time(f.start.stamp)
		toHost = end - e.autonomous.Time(f.end.stamp)
		end -= toHost
	}
	e.settle(f, toHost)
	if err := e.settleExperts(f, toHost); err != nil {
		return err
	}
	f.report.Elapsed = max(1, end-start)
	if !e.resting {
		f.report.Idle = max(0, start-e.lastEnd)
	}
	e.lastEnd, e.resting = end, false
	if e.timeline != nil {
		e.timeline.Span(int(step.Device), f.strategy.String(), start+toHost, end+toHost, f.rows)
	}
	if f.weighs {
		e.subBatches[0].readWeights()
	}
	if f.weighs && !e.delayed.parked {
		e.subBatches[1].readWeights()
	}
	for place, r := range e.remotes {
		if r.Err() != nil {
			f.fail(step.Place(place + 1))
		}
	}
	return nil
}

func (f *flight) fail(lost step.Place) {
	for _, d := range f.dependencies {
		if result := &f.report.Results[d.result]; d.place == lost {
			*result = step.Result{Sequence: result.Sequence, Outcome: step.Failed}
		}
	}
}

// catchUp waits, in the middle of a launch, for all that has been queued.
func (e *Executor) catchUp() error {
	if err := e.land(e.earlier); err != nil {
		return err
	}
	now := e.moment()
	if err := e.device.Wait(e.device.Record()); err != nil {
		return err
	}
	if e.autonomous != nil {
		e.settle(e.latest, e.now()-e.autonomous.Time(now.stamp))
		e.latest.tasks.add(hostTask{from: now.stamp, to: e.autonomous.Stamp()})
	}
	return nil
}
