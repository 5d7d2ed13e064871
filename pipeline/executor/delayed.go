package executor

import "github.com/nearkv/nearkv/internal/step"

// delayedRows is where the second sub-batch stands under the delayed strategy.
//
// Its rows join the first sub-batch for one stage, and park at the attention that
// follows. The pass goes on without them unless their result is already back, so
// they usually advance one layer a pass. One group of them is enough: each row costs its
// worker one layer a pass however rows are grouped.
type delayedRows struct {
	parked bool
	stage  int // the last that they ran
	passes int // that have gone by them there
}

// runDelayed runs one pass of the first sub-batch, which the delayed rows join where they can.
func (e *Executor) runDelayed() error {
	first, second, d := &e.subBatches[0], &e.subBatches[1], &e.delayed
	e.latest.unattended = false // its rows may outlive it
	first.begin()
	joined := !d.parked && !second.empty()
	if joined {
		second.keep()
		second.begin()
		first.Join(second.SubBatch, false)
	}
	for i, stage := range e.model.Stages {
		first.Run(stage)
		if stage.Attention == nil {
			break
		}
		if joined {
			second.attend(false)
			*d = delayedRows{parked: true, stage: i}
			joined = false
		}
		first.attend(false)
		e.transfers.run(first.Layer)
		first.collect()
		if !d.parked || d.stage != i {
			continue
		}
		// Only here does the host have to catch up with the device.
		if err := e.catchUp(); err != nil {
			return err
		}
		d.passes++
		if d.passes > e.setup.DelayDepth || second.ready() {
			second.collect()
			first.Join(second.SubBatch, true)
			d.parked = false
			joined = true
			e.latest.report.Joins++
		}
	}
	if joined {
		second.end()
	}
	first.end()
	return nil
}

// drainDelayed runs the delayed rows' remaining stages by themselves, which frees their sub-batch.
func (e *Executor) drainDelayed() error {
	second := &e.subBatches[1]
	for _, stage := range e.model.Stages[e.delayed.stage+1:] {
		second.collect()
		second.advance(stage, false)
	}
	if err := e.follow(second); err != nil {
		return err
	}
	if err := e.catchUp(); err != nil {
		return err
	}
	second.readWeights()
	e.latest.addChunks(second, step.Done)
	e.delayed.parked = false
	e.latest.report.Drained = true
	return nil
}
