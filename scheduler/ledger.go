package scheduler

import (
	"math"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
)

// logEvery bounds the lines about changes of strategy, which can come with every step.
const logEvery = time.Second

// ledger accounts for the steps' time, and for how well it was predicted.
type ledger struct {
	times  step.Times
	errors [512]float64 // of the latest steps
	steps  int

	strategy step.Strategy
	changes  int           // since the last that was logged
	quiet    time.Duration // likewise, in the steps' own time
}

func (l *ledger) add(report *step.Report) {
	l.times.DeviceBusy += (report.Elapsed - report.Waited - report.Experts).Seconds()
	l.times.DeviceWaiting += (report.Waited + report.Experts).Seconds()
	l.times.Experts += report.Experts.Seconds()
	l.times.DeviceIdle += report.Idle.Seconds()
	var offloaded bool
	for i := range report.Workers {
		w := &report.Workers[i]
		offloaded = offloaded || w.Attending > 0
		l.times.Workers += w.Attending.Seconds()
		l.times.Transfer += (w.Copying + w.Link).Seconds()
		l.times.HandOffs += w.LinkCalls
		l.times.HandOffSeconds += w.Link.Seconds()
	}
	if offloaded {
		l.times.Offloaded += (report.Elapsed + report.Idle).Seconds()
		l.times.OffloadedIdle += (report.Waited + report.Idle).Seconds()
	}
}

// judge compares a step with its prediction, and logs a change of strategy.
func (l *ledger) judge(d *step.Decision, report *step.Report, log *zap.Logger) {
	l.errors[l.steps%len(l.errors)] = math.Abs(d.Predicted[d.Strategy]/report.Elapsed.Seconds() - 1)
	l.steps++
	if between := d.Guesses && d.Strategy == step.GPUOnly; d.Strategy != l.strategy && !between {
		l.strategy = d.Strategy
		l.changes++
	}
	l.quiet += report.Elapsed
	if l.changes == 0 || l.quiet < logEvery && l.steps > l.changes {
		return
	}
	if line := log.Check(zap.InfoLevel, "strategy changed"); line != nil {
		line.Write(l.describe(d)...)
	}
	l.changes, l.quiet = 0, 0
}

func (l *ledger) describe(d *step.Decision) []zap.Field {
	fields := []zap.Field{zap.Stringer("to", d.Strategy), zap.String("reason", d.Reason), zap.Int("changes", l.changes)}
	for strategy, seconds := range d.Predicted {
		if seconds > 0 {
			fields = append(fields, zap.Dict(step.Strategy(strategy).String(),
				zap.Float64("predicted_ms", math.Round(seconds*1e5)/100), zap.Float64("tokens", math.Round(d.Rows[strategy]*10)/10)))
		}
	}
	return fields
}

func (l *ledger) snapshot() step.Times {
	times := l.times
	if recent := slices.Sorted(slices.Values(l.errors[:min(l.steps, len(l.errors))])); len(recent) > 0 {
		times.PredictionError = recent[len(recent)/2]
	}
	return times
}
