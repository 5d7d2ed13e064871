package cuda

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cuda/driver"
)

// assignDivisor is by how much Assign extends the range of float16. Values down to 0.004 keep all their bits.
const assignDivisor = 64

// assigning is the constants with which the kernels of Gather and Gate do an Assign.
type assigning struct {
	everyRow driver.Ptr // [row]: its own number
	gate     driver.Ptr // one number, whose sigmoid is 1 over the divisor
	divisors driver.Ptr // [row]; none in bfloat16
}

func (d *Device) prepareAssign() (err error) {
	everyRow, gate := make([]int32, roundUp(d.config.MaxRows, padding)), float32(math.Inf(1))
	for row := range everyRow {
		everyRow[row] = int32(row)
	}
	upload := func(data []byte) (at driver.Ptr) {
		if err == nil {
			at, err = d.uploadAll(data)
		}
		return at
	}
	if d.bf16 == 0 {
		gate = -float32(math.Log(assignDivisor - 1))
		d.assigning.divisors = upload(asBytes(slices.Repeat([]float32{assignDivisor}, len(everyRow))))
	}
	d.assigning.everyRow, d.assigning.gate = upload(asBytes(everyRow)), upload(asBytes([]float32{gate}))
	return err
}

// NewView implements device.Memory.
func (d *Device) NewView(of device.Buffer, first, cols int) device.Buffer {
	whole := d.buffers[of.ID]
	d.buffers = append(d.buffers, buffer{values: whole.values + driver.Ptr(4*first), cols: int32(cols), stride: whole.stride})
	return device.Buffer{ID: len(d.buffers) - 1, Rows: of.Rows}
}

// Assign implements device.Queue.
func (d *Device) Assign(dst, src device.Buffer) {
	out, in := d.settled(dst), d.settled(src)
	if out.values != 0 {
		overRows(d, gatherKernel, d.rows(dst), out.cols, &gatherArgs{
			Dst: out.values, Src: in.values, Rows: d.assigning.everyRow, Cols: out.cols, DstStride: out.stride, SrcStride: in.stride,
		})
		return
	}
	out.divisors = d.assigning.divisors
	overStretches(d, gateKernel, d.rows(dst), out.cols, &gateArgs{
		Operand: out.operand, Src: in.values, Gates: d.assigning.gate, OneGate: 1, Cols: out.cols, DstStride: out.stride, SrcStride: in.stride, BF16: d.bf16,
	})
}
