package scheduler

import (
	"sync"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/pipeline/controller"
	"github.com/nearkv/nearkv/pipeline/executor"
	"github.com/nearkv/nearkv/scheduler/core"
)

// loop runs one model's steps, on real hardware or on simulated.
type loop struct {
	log   *zap.Logger
	info  step.ModelInfo
	dtype step.DType
	// quantisation is the weights' encodings, as model.Weights words them.
	quantisation string
	split        model.Split // of the weights, between the device and the host
	setup        *step.Setup
	offloads     bool // it has workers, and may put KV on them
	executor     *executor.Executor
	draftModel   *draftModel // may be nil

	mu         sync.Mutex // not held while the executor runs
	core       *core.Core
	controller *controller.Controller // nil if no worker is ever used, and nothing drafted
	running    bool                   // a step has been launched, and not concluded
	decision   *controller.Decision   // for that step, or else the last
	ledger     ledger
}

// progress is what a call of step came to.
type progress uint8

const (
	idle    progress = iota // there is no request
	blocked                 // every request waits for something, such as its grammar's mask or a lost worker
	ran
)

// step launches a step, and commits the one that was running. It commits the new one too, unless the next can be planned
// while that runs. It is called, and returns, with the lock held. An error means that the device is unusable.
func (l *loop) step() (progress, error) {
	if l.core.Len() == 0 && !l.executor.Parked() {
		if l.running {
			return ran, l.settle()
		}
		l.executor.Rest()
		return idle, nil
	}
	plan, decision, err := l.plan()
	if err != nil {
		return ran, err
	}
	if len(plan.Chunks)+len(plan.Moves)+len(plan.Saves) == 0 && !l.executor.Parked() {
		if l.running {
			return ran, l.settle()
		}
		return blocked, nil
	}
	l.mu.Unlock()
	err = l.executor.Launch(plan)
	l.mu.Lock()
	if err == nil {
		err = l.settle()
	}
	if err != nil {
		return ran, err
	}
	l.running, l.decision = true, decision
	if l.mayPlanAhead() {
		return ran, nil
	}
	return ran, l.settle()
}

// plan has the core describe what could run, the controller decide how, and the core build that step.
func (l *loop) plan() (*step.Plan, *controller.Decision, error) {
	if l.controller == nil {
		l.core.Schedule(step.Advice{}, l.running)
		return l.core.Plan(&step.Decision{}), nil, nil
	}
	if l.offloads {
		l.controller.Expect(l.core.Demand())
	}
	work := l.core.Schedule(l.controller.Advice(), l.running)
	if len(work.Offers) > 0 {
		if err := l.speculate(work); err != nil {
			return nil, nil, err
		}
	}
	decision := l.controller.Decide(work)
	return l.core.Plan(&decision.Decision), decision, nil
}

// speculate adds the drafts that are worth verifying to some work. It lets go of the lock while a proposer computes them.
func (l *loop) speculate(work *step.Work) error {
	lengths := l.controller.Speculate(work)
	if l.core.Proposes(lengths) {
		l.mu.Unlock()
		took, err := l.core.Proposer.Propose(work.Offers, lengths)
		l.mu.Lock()
		if err != nil {
			return err
		}
		l.executor.Lent(took)
		l.ledger.times.DeviceBusy += took.Seconds()
	}
	l.core.Speculate(lengths)
	return nil
}

// mayPlanAhead reports whether the next step is to be planned while the last one runs.
func (l *loop) mayPlanAhead() bool {
	return l.executor.Unattended() && l.core.MayPlanAhead() && (l.decision == nil || !l.decision.Awaited)
}

// settle waits for the running step, if there is one, and concludes it. It lets go of the lock meanwhile.
func (l *loop) settle() error {
	if !l.running {
		return nil
	}
	l.mu.Unlock()
	report, err := l.executor.Finish()
	l.mu.Lock()
	l.running = false
	if err == nil {
		l.conclude(l.decision, report)
	}
	return err
}

// conclude has the controller learn from a step, and the core commit its results.
func (l *loop) conclude(decision *controller.Decision, report *step.Report) {
	l.ledger.add(report)
	if l.controller != nil {
		l.controller.Observe(decision, report)
		l.ledger.judge(&decision.Decision, report, l.log)
	}
	l.core.Commit(report.Results)
}
