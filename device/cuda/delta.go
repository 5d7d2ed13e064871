package cuda

import (
	"fmt"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cuda/driver"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// This file is Gated DeltaNet layers and their states. kernels/cuda/delta.cu explains the steps.

func checkDelta(s *step.DeltaShape) error {
	if s.KeyDim%4 != 0 || s.KeyDim > maxDeltaKeyDim || s.ValueDim%4 != 0 || s.Taps-1 > convolvedRows {
		return fmt.Errorf("in linear attention, a GPU takes head sizes that are multiples of 4, keys up to %d and convolutions up to %d, but this model has %d, %d and %d: use --device cpu",
			maxDeltaKeyDim, convolvedRows+1, s.KeyDim, s.ValueDim, s.Taps)
	}
	return nil
}

// NewStates implements device.Memory.
func (d *Device) NewStates(count int) (err error) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	need := int64(count) * d.config.Delta.StateBytes()
	if free, total := d.gpu.MemInfo(); d.gpu.Err() == nil && need > free-Headroom(total) {
		return fmt.Errorf("%d recurrent states need %s, but the GPU has %s to spare", count, host.FormatBytes(need), host.FormatBytes(max(0, free-Headroom(total))))
	}
	d.states, err = d.gpu.Alloc(need)
	return err
}

// DeltaNet implements device.Queue. The runs go in a list, padded with empty ones, so that one graph serves a whole bucket in any states.
func (d *Device) DeltaNet(dst, scratch, src device.Buffer, layer device.DeltaLayer, runs []step.Run) {
	shape, out, mixed, in, rows := &d.config.Delta, &d.buffers[dst.ID], d.settled(scratch), d.settled(src), d.rows(dst)
	out.divisors = 0
	d.runList = append(d.runList[:0], runs...)
	for d.batch.padded && len(d.runList) < rows {
		d.runList = append(d.runList, step.Run{})
	}
	var longest int
	for i := range runs {
		longest = max(longest, int(runs[i].Rows))
	}
	args := deltaArgs{
		Dst: out.operand, Mixed: mixed.values, Src: in.values, Runs: d.sharedList(d.batch.at, asBytes(d.runList)),
		States: d.states + driver.Ptr(4*layer.Index*shape.LayerElems()), StateStride: shape.StateBytes() / 4,
		Weights: d.vectors[layer.Taps], LogRate: d.vectors[layer.LogRate], StepBias: d.vectors[layer.StepBias], Norm: d.vectors[layer.Norm],
		KeyHeads: int32(shape.KeyHeads), Heads: int32(shape.Heads), Neighbours: int32(shape.Neighbours()),
		KeyDim: int32(shape.KeyDim), ValueDim: int32(shape.ValueDim), Taps: int32(shape.Taps),
		LengthEps: device.DeltaEps, NormEps: d.config.NormEps, DstStride: out.stride, MixedStride: mixed.stride, SrcStride: in.stride, BF16: d.bf16,
	}
	const threads = 4 * warpLanes
	enqueue(&d.launcher, convolveKernel, driver.Dim{X: len(d.runList), Y: ceilDiv(shape.Channels(), threads), Z: ceilDiv(longest, convolvedRows)}, threads, &args)
	enqueue(&d.launcher, deltaRuleKernel, driver.Dim{X: len(d.runList), Y: shape.Heads, Z: ceilDiv(shape.ValueDim, warpLanes)}, threads, &args)
	enqueue(&d.launcher, deltaNormKernel, grid(rows, ceilDiv(shape.Heads*warpLanes, threads)), threads, &args)
}
