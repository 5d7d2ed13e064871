package cpu

import (
	"errors"
	"fmt"
	"io"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/kvstore"
)

// KVShare is the part of the available memory that the KV pool takes by
// default. Workers on the same host take half.
const KVShare = 0.25

// Device implements device.Device.
type Device struct {
	config device.Config
	set    *kernels.Set
	team   *host.Team[op]

	matrices []matrix    // [device.Matrix]
	vectors  [][]float32 // [device.Vector]
	buffers  []step.Rows // [device.Buffer.ID]
	narrow   []int       // [device.Buffer.ID]: its columns if it holds what Set.Narrow makes of them, or else 0
	owned    []io.Closer
	store    *store
	mixtures []*mixture // [device.Experts-1]
	mixer    *mixer

	pinned   bool
	arena    *kvstore.Arena
	stream   []uint16 // the stream buffer, which is one plane
	ropes    []*step.Rope
	ropeOf   []int              // [layer]: its index in ropes, or -1
	samplers []*kernels.Sampler // [thread]
	wide     [][]float32        // [thread]: a row on its way to a narrow buffer, or to a sum
	narrowed step.Rows          // a product's input, if that must be narrow and its buffer is not
	scratch  []*kernels.Scratch // [thread]
	prepared []float32          // the input of a product with quantised weights; nil if there are none
	ragged   step.Rows          // the product of a ragged part
	batches  []*batchState
	batch    *batchState // in use

	states       []float32 // [state][layer]
	headMatrices []float32 // [thread]: for a run that keeps no state
}

// batchState is a batch and what the device derives from it.
type batchState struct {
	*step.Batch
	attention *attend.Runner
	angles    []step.Rows // [rope][row]: the cosines of its position, then the sines
}

// Open starts a device with a thread for each of cpus, bound to it if pinned is set.
func Open(config device.Config, isa host.ISA, cpus host.CPUs, pinned bool) (*Device, error) {
	d := &Device{config: config, set: kernels.For(isa), pinned: pinned, matrices: []matrix{nil}, vectors: [][]float32{nil}}
	d.store = &store{set: d.set, dtype: config.DType, threads: len(cpus)}
	d.mixer, d.owned = newMixer(d.store, config.MaxRows), []io.Closer{d.store}
	d.ropes, d.ropeOf = config.DistinctRopes()
	for range cpus {
		d.samplers = append(d.samplers, d.set.NewSampler(config.Vocab))
		d.wide = append(d.wide, nil)
		d.scratch = append(d.scratch, d.set.NewScratch())
	}
	d.headMatrices = make([]float32, len(cpus)*config.Delta.KeyDim*config.Delta.ValueDim)
	var err error
	d.team, err = host.NewTeam(cpus, pinned, d.run)
	if err != nil {
		return nil, err
	}
	return d, nil
}

// Name implements device.Device.
func (d *Device) Name() string {
	return fmt.Sprintf("cpu (%s, %s, threads: %d)", host.CPUName(), d.set.ISA(), d.team.Threads())
}

// Close implements device.Device.
func (d *Device) Close() (err error) {
	d.team.Close()
	for _, resource := range d.owned {
		err = errors.Join(err, resource.Close())
	}
	return err
}

// NewVector implements device.Memory.
func (d *Device) NewVector(values []float32) (device.Vector, error) {
	padded := make([]float32, d.set.Padded(len(values)))
	copy(padded, values)
	d.vectors = append(d.vectors, padded)
	return device.Vector(len(d.vectors) - 1), nil
}

// NewBuffer implements device.Memory.
func (d *Device) NewBuffer(rows, cols int, use device.Use) (device.Buffer, error) {
	buffer, err := d.newRows(rows, cols)
	var narrow int
	if use == device.Operand && d.set.Narrows(d.config.DType) && !d.store.hasPacked {
		narrow = cols
		buffer.Cols, buffer.Stride = ceilDiv(cols, 2), stride(d.set, ceilDiv(cols, 2))
	}
	for thread, row := range d.wide {
		if len(row) < cols {
			d.wide[thread] = make([]float32, d.set.Padded(cols))
		}
	}
	d.buffers = append(d.buffers, buffer)
	d.narrow = append(d.narrow, narrow)
	return device.Buffer{ID: len(d.buffers) - 1, Rows: rows}, err
}

// NewView implements device.Memory.
func (d *Device) NewView(of device.Buffer, first, cols int) device.Buffer {
	whole := d.buffers[of.ID]
	d.buffers, d.narrow = append(d.buffers, step.Rows{Data: whole.Data[first:], Cols: cols, Stride: whole.Stride}), append(d.narrow, 0)
	return device.Buffer{ID: len(d.buffers) - 1, Rows: of.Rows}
}

// widenBuffers makes the narrow buffers float32 once there are quantised weights, whose products read that.
func (d *Device) widenBuffers() {
	for id, cols := range d.narrow {
		if cols > 0 && d.store.hasPacked {
			d.buffers[id].Cols, d.buffers[id].Stride, d.narrow[id] = cols, stride(d.set, cols), 0
		}
	}
}

// stride gives a row an odd number of cache lines, so that the rows of a
// tile fall in different cache sets.
func stride(set *kernels.Set, cols int) int { return set.Padded(cols) | 16 }

func (d *Device) newRows(rows, cols int) (step.Rows, error) {
	data, err := d.NewStaging(rows * stride(d.set, cols))
	return step.Rows{Data: data, Cols: cols, Stride: stride(d.set, cols)}, err
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }

// NewStaging implements device.Memory.
func (d *Device) NewStaging(elems int) ([]float32, error) {
	memory, err := host.Map(4 * int64(elems))
	if err != nil {
		return nil, err
	}
	d.owned = append(d.owned, memory)
	return host.View[float32](memory.Bytes), nil
}

// Adopt implements device.Memory.
func (d *Device) Adopt([]byte) error { return nil }

// Disown implements device.Memory.
func (d *Device) Disown([]byte) {}

// SparePages implements device.Memory.
func (d *Device) SparePages(func() error) (int, error) {
	available, err := host.AvailableMemory()
	return int(KVShare * float64(available) / float64(d.config.Layout.PageBytes())), err
}

// NewPages implements device.Memory.
func (d *Device) NewPages(pages, streamPages int) error {
	available, err := host.AvailableMemory()
	if err != nil {
		return err
	}
	if need := float64(pages) * float64(d.config.Layout.PageBytes()); need > float64(available) {
		return fmt.Errorf("%d tokens of KV need %.1f GiB, but %s of memory is available",
			d.config.Layout.PoolTokens(pages), need/(1<<30), host.FormatBytes(available))
	}
	d.arena, err = kvstore.NewArena(d.config.Layout, pages)
	if err != nil {
		return err
	}
	d.owned = append(d.owned, d.arena)
	stream, err := d.NewStaging(streamPages * d.config.Layout.Stride((*step.Shape).PageElems) / 2)
	d.stream = host.View[uint16](stream)
	return err
}

// pages returns one layer of the pool, or else the stream buffer.
func (d *Device) pages(layer int, buffered bool) []uint16 {
	if buffered {
		return d.stream
	}
	return d.arena.Layer(layer)
}
