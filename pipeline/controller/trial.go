package controller

import "github.com/nearkv/nearkv/internal/step"

const (
	// Offload has to be predicted startGain times as fast as gpu-only to start, and to be
	// keepGain times as fast to go on. That is about the model's error.
	startGain, keepGain = 1.03, 1.02
	// A trial ends when it is lagSteps of gpu-only behind. It remembers no more than memorySteps, either way.
	lagSteps, memorySteps = 2, 8
	// Trials that fail may lose retryShare of all time, and retryGainShare of the gain that is predicted meanwhile.
	retryShare, retryGainShare = 0.003, 0.1
	// repaySteps is about how long a trial has to earn back what it spent on getting KV to workers.
	repaySteps = 256
	// recovery is how many times as fast workers must become for a loss to be forgotten.
	recovery = 2.5
)

// trial holds offload to what it achieves, whatever is predicted. Each step that involves workers earns the time that
// gpu-only would have needed for its work, less the time that it took. A trial that falls behind ends, and
// the next waits until the loss is a small share of the time since.
type trial struct {
	open     bool
	counting bool    // steps count toward its lead: it is open, or has ended and its sequences are still returning
	lead     float64 // seconds ahead of gpu-only
	invested float64 // seconds that the lead has lost to moves and prompts, which have yet to pay off
	missed   float64 // seconds that offload would have saved, in the latest steps in a row that could have had it
	idle     float64 // seconds that the device usually idles before a step without offload
	// slowest is the workers' time for a fixed load, at its worst since the last trial.
	slowest   float64
	recovered bool // they have since become much faster, so the next trial need not wait
}

// advance opens or ends the trial. It starts once waiting
// has lost as much as starting would cost, so that no passing gain moves sequences.
func (t *trial) advance(s steadyState, stepTime, workerTime float64) {
	if t.open {
		t.open = s.Sequences > 0 && t.lead+t.invested > -lagSteps*stepTime
		t.missed = 0
		t.slowest = workerTime
		t.recovered = false
		return
	}
	t.slowest = max(t.slowest, workerTime)
	if workerTime*recovery < t.slowest {
		t.lead = max(0, t.lead)
		t.slowest = workerTime
		t.recovered = true
	}
	if s.Sequences == 0 {
		t.missed = 0
		return
	}
	t.missed += s.gain
	if t.lead < 0 {
		t.lead += retryGainShare * s.gain
	}
	t.open = t.lead >= 0 && (t.missed >= s.moving || t.recovered)
}

// pause is called when gpu-only has to be timed anew. Only a trial that is ahead may then pay for its moves again.
func (t *trial) pause() { t.open = t.open && t.lead >= 0 }

// judge adds the step that has just run to the lead. The cost model must not have seen it yet.
func (c *Controller) judge(d *Decision, report *step.Report) {
	t, elapsed := &c.trial, report.Elapsed.Seconds()
	t.lead += retryShare * elapsed
	t.invested -= t.invested / repaySteps
	offloads := d.offloads || d.hasCandidates || d.Guesses
	t.counting = t.open || t.counting && offloads
	// Emptying a stalled worker costs as much whether or not the others go on.
	excused := report.Drained || len(c.advice.Avoid) > 0 && c.costs.waitsForStall(d.load)
	if !offloads {
		t.idle += (min(report.Idle.Seconds(), c.baseline.seconds) - t.idle) / memorySteps
	}
	if offloads && t.counting && !excused {
		// A step that needs the host keeps it from planning ahead, which gpu-only would not.
		elapsed += max(0, report.Idle.Seconds()-t.idle)
		alone, predicted := c.baselineTime(d), d.Predicted[d.Strategy]
		if t.open {
			alone /= keepGain
		}
		if t.open && d.fewOnDevice {
			p := c.costs.split(d.load)
			alone /= c.costs.device.unknownSlowdown(c.costs.contention(&p, d.Strategy))
		}
		// Saves have a budget of their own.
		alone += d.saveSeconds
		t.lead += alone - min(elapsed, predicted+c.baseline.seconds) // one hiccup ends no trial
		if t.open && d.transfers {
			t.invested += max(0, predicted-alone)
		}
	}
	memory := memorySteps * c.baseline.seconds
	t.lead = max(-memory-t.invested, min(memory, t.lead))
}

// workerTime returns what all workers together take for a fixed load, which is forever if none is left.
func (c *Controller) workerTime() float64 {
	const rows, context = 8, 1024
	var speed float64
	for w, vacant := range c.costs.vacant {
		if !vacant {
			speed += 1 / c.Attending(step.Place(w+1), rows, rows*context)
		}
	}
	return 1 / speed
}
