package model

import (
	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/network"
)

// SubBatch is the activations of one batch, on its way through the stages.
type SubBatch struct {
	Hidden device.Buffer
	// HandOff is the attention that the sub-batch has come to.
	HandOff

	model    *Model
	index    int             // its batch index on the device
	handOffs []HandOff       // [layer]
	inputs   *network.Sliced // as in network.Rows
	joined   *SubBatch       // whose rows follow the batch's own through the next stage, if any do

	runs, joinedRuns []step.Run // the batch's own, and those followed by the joined rows'
}

// HandOff is one layer's attention, for a sub-batch's rows. Layers of the same widths share buffers.
type HandOff struct {
	Layer         int
	QKV, Attended device.Buffer
	Spare         device.Buffer // takes partial results on their way into Attended; only the first sub-batch has one
}

func handOffWidths(s *step.Shape) [3]int { return [3]int{s.Heads, s.KVHeads, s.HeadDim} }

func newSubBatch(m *Model, l *network.Loader, index, rows int) *SubBatch {
	s := &SubBatch{model: m, index: index, Hidden: l.Buffer(rows, l.Config.Hidden, device.Residual)}
	if c := l.Config; c.LayerInput > 0 {
		s.inputs = l.Slice(l.Buffer(rows, c.Layers*c.LayerInput, device.Values), c.LayerInput)
	}
	byWidths := map[[3]int]HandOff{}
	for layer := range m.Layout.Layers() {
		shape := m.Layout.Shape(layer)
		widths := handOffWidths(shape)
		h, ok := byWidths[widths]
		if !ok {
			h.QKV = l.Buffer(rows, shape.QKVCols(), device.Values)
			h.Attended = l.Buffer(rows, shape.PartialCols(), device.Values|device.Operand)
			if index == 0 {
				h.Spare = l.Buffer(rows, shape.PartialCols(), device.Values|device.Operand)
			}
			byWidths[widths] = h
		}
		h.Layer = layer
		s.handOffs = append(s.handOffs, h)
	}
	return s
}

// Use makes this the device's batch, and returns the queue.
func (s *SubBatch) Use() device.Queue {
	s.model.queue.Use(s.index)
	return s.model.queue
}

// comeTo moves on to the hand-off after a stage, if there is one.
func (s *SubBatch) comeTo(a *network.Attention) {
	if a != nil {
		h, n := &s.handOffs[a.Layer], s.Hidden.Rows
		s.HandOff = HandOff{Layer: h.Layer, QKV: h.QKV.First(n), Attended: h.Attended.First(n), Spare: h.Spare.First(n)}
	}
}

// Begin queues the embedding of a batch.
func (s *SubBatch) Begin(batch *step.Batch) {
	s.Hidden = s.Hidden.First(len(batch.Tokens))
	s.runs = batch.Runs
	s.model.queue.Begin(s.index, batch)
	s.model.Embed(s.model.queue, s.Hidden)
	if s.inputs != nil {
		s.model.LayerInputs(s.model.queue, network.Rows{Hidden: s.Hidden, Inputs: s.inputs})
	}
}

// Join adds another sub-batch's rows to this one for one stage, so that the weights are
// read once for both. Both must be before the first stage or, if attended is set, after the same attention.
// The stage that was last joined must have ended.
func (s *SubBatch) Join(other *SubBatch, attended bool) {
	q, own, n := s.Use(), s.Hidden.Rows, other.Hidden.Rows
	s.joined = other
	s.joinedRuns = append(s.joinedRuns[:0], s.runs...)
	for _, run := range other.runs {
		run.Row += int32(own)
		s.joinedRuns = append(s.joinedRuns, run)
	}
	q.Copy(s.Hidden.Slice(own, n), other.Hidden)
	if s.inputs != nil {
		q.Copy(s.inputs.All.Slice(own, n), other.inputs.All.First(n))
	}
	if attended {
		q.Copy(s.Attended.Slice(own, n), other.Attended)
	}
}

// Run queues a stage, and gives joined rows back. If attention follows, it stores the keys
// and values that belong on the device, and the caller queues whatever turns QKV into Attended.
func (s *SubBatch) Run(stage network.Stage) {
	q, own, other, attended := s.Use(), s.Hidden.Rows, s.joined, s.Attended
	s.joined = nil
	s.comeTo(stage.Attention)
	n, runs := own, s.runs
	if other != nil {
		n, runs = own+other.Hidden.Rows, s.joinedRuns
	}
	for _, block := range stage.Blocks {
		block(q, network.Rows{Hidden: s.Hidden.First(n), QKV: s.QKV.First(n), Attended: attended.First(n), Runs: runs, Inputs: s.inputs})
	}
	if other != nil {
		other.comeTo(stage.Attention)
		if stage.Attention != nil {
			q.Copy(other.QKV, s.QKV.Slice(own, other.QKV.Rows))
		}
		q.Copy(other.Hidden, s.Hidden.Slice(own, other.Hidden.Rows))
		other.store(stage.Attention)
	}
	s.store(stage.Attention)
}

func (s *SubBatch) store(a *network.Attention) {
	if a != nil {
		s.Use().Store(s.QKV, a.Layer, a.Norms)
	}
}

// End queues the sampling of the batch's sampled rows, and returns their logits.
func (s *SubBatch) End(batch *step.Batch) device.Buffer {
	q, m := s.Use(), s.model
	sampled, logits := m.sampled.First(len(batch.Sampled)), m.logits.First(len(batch.Sampled))
	if len(batch.Sampled) > 0 {
		q.Gather(sampled, s.Hidden)
		m.Head(q, logits, sampled)
		q.Sample(logits)
	}
	return logits
}
