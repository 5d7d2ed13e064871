package plan

import (
	"cmp"
	"context"
	"time"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/bench/trace"
	"github.com/nearkv/nearkv/internal/step"
)

const (
	// maxQueued bounds the prompts in memory. Any further request would wait behind these anyway, and its clock runs.
	maxQueued = 4096
	// lookEvery is the steps between two looks at what holds the queue up.
	lookEvery = 16
)

// simulation is what a driver needs of a *scheduler.Simulation.
type simulation interface {
	Submit(request *step.Request) error
	Step() (ran bool, err error)
	Now() time.Duration
	Skip(to time.Duration)
	Stats() step.Stats
}

// driver is the client of one simulated run, under the definitions of package load.
type driver struct {
	engine      simulation
	requests    []trace.Request
	vocab       int
	concurrency int // 0 sets no limit

	due      *trace.Schedule
	inFlight int

	point                 results.Point
	refusal               error // the first
	ttft, tpot, itl, e2el []float64
	occupancy
}

// occupancy is how a run used its room, in shares of its time.
type occupancy struct {
	queued, running, workersFull float64 // some request waited; the mean number that ran; over 90% of the workers' pages were active
}

func (d *driver) run(ctx context.Context) error {
	start := d.engine.Now()
	d.due = trace.NewSchedule(d.requests, start)
	for steps, looked := 0, start; d.due.Pending() || d.inFlight > 0; steps++ {
		for d.due.Pending() && d.due.NextAt() <= d.engine.Now() && d.inFlight < min(maxQueued, cmp.Or(d.concurrency, maxQueued)) {
			d.send(d.due.Pop())
		}
		ran, err := d.engine.Step()
		err = cmp.Or(err, ctx.Err())
		if err != nil {
			return err
		}
		if !ran && d.due.Pending() {
			d.engine.Skip(d.due.NextAt())
			looked = d.engine.Now()
		} else if steps%lookEvery == 0 {
			d.look((d.engine.Now() - looked).Seconds())
			looked = d.engine.Now()
		}
	}
	d.summarise((d.engine.Now() - start).Seconds())
	return nil
}

func (d *driver) look(seconds float64) {
	s := d.engine.Stats()
	d.running += seconds * float64(s.Running)
	if s.Waiting > 0 {
		d.queued += seconds
	}
	if w := s.Workers; w.ActivePages > 9*(w.FreePages+w.CachedPages) {
		d.workersFull += seconds
	}
}

func (d *driver) send(a trace.Timed) {
	r := &d.requests[a.Index]
	s := &stream{driver: d, index: a.Index, sent: a.At}
	d.inFlight++
	if d.concurrency > 0 { // waiting for a slot is not latency
		s.sent = d.engine.Now()
	}
	err := d.engine.Submit(&step.Request{Prompt: r.Prompt(d.vocab), MaxTokens: r.OutputTokens, IgnoreEOS: true, Sampling: step.Sampling{TopP: 1}, Sink: s})
	if err != nil {
		s.Finish(step.FinishError, err)
	}
}

func (d *driver) summarise(seconds float64) {
	p, stats := &d.point, d.engine.Stats()
	if p.Failed > 0 && p.Completed == 0 {
		p.Error = d.refusal.Error()
		return
	}
	p.Seconds, p.OutputThroughput = seconds, float64(p.OutputTokens)/seconds
	p.TTFT, p.TPOT = results.NewLatency(load.Distribute(d.ttft)), results.NewLatency(load.Distribute(d.tpot))
	p.ITL, p.E2EL = results.NewLatency(load.Distribute(d.itl)), results.NewLatency(load.Distribute(d.e2el))
	if attended := stats.Device.AttendedTokens + stats.Workers.AttendedTokens; attended > 0 {
		p.RatioReached = new(float64(stats.Workers.AttendedTokens) / float64(attended))
	}
	var accepted, longest int
	for position, n := range stats.Drafts.Accepted {
		if n > 0 {
			accepted, longest = accepted+int(n), position+1
		}
	}
	p.Drafts = load.NewDrafts(int(stats.Drafts.Drafts), int(stats.Drafts.Tokens), accepted, stats.Drafts.Accepted[:longest])
	t := stats.Times
	p.Time = &load.StepTime{DeviceBusy: t.DeviceBusy, DeviceWaiting: t.DeviceWaiting, DeviceIdle: t.DeviceIdle, Workers: t.Workers, Transfer: t.Transfer, Experts: t.Experts}
	p.WorkerKVTokens = (stats.Workers.FreePages + stats.Workers.CachedPages) * step.PageTokens
	d.occupancy = occupancy{d.queued / seconds, d.running / seconds, d.workersFull / seconds}
}

// stream times one request. It implements step.Sink.
type stream struct {
	*driver
	index             int
	sent, first, last time.Duration
	tokens            int
	midStep           bool // the next token comes in the same chunk as the last
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }

func (s *stream) Emit(sample *step.Sample, _ bool) bool {
	now := s.engine.Now()
	s.tokens++
	if s.tokens == 1 {
		s.first = now
		s.point.CachedTokens += int(sample.Cached)
	} else if !s.midStep {
		s.itl = append(s.itl, milliseconds(now-s.last))
	}
	s.last, s.midStep = now, sample.More
	return false
}

func (s *stream) Finish(_ step.Finish, err error) {
	s.inFlight--
	s.due.End(trace.Timed{Index: s.index, At: s.engine.Now()})
	if err != nil {
		s.point.Failed++
		s.refusal = cmp.Or(s.refusal, err)
		return
	}
	s.point.Completed++
	s.point.InputTokens += s.requests[s.index].InputTokens
	s.point.OutputTokens += s.tokens
	s.ttft, s.e2el = append(s.ttft, milliseconds(s.first-s.sent)), append(s.e2el, milliseconds(s.last-s.sent))
	if s.tokens > 1 {
		s.tpot = append(s.tpot, milliseconds(s.last-s.first)/float64(s.tokens-1))
	}
}
