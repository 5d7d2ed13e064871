package cuda

import (
	"fmt"
	"math"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cuda/driver"
	"github.com/nearkv/nearkv/internal/half"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
)

const (
	padding     = 64       // rows and columns come in multiples of this: the largest tile of a product
	uploadBytes = 32 << 20 // of weights at a time
)

// memory is what a device has allocated.
type memory struct {
	matrices      []matrix     // [device.Matrix]
	mixtures      []mixture    // [device.Experts-1]
	vectors       []driver.Ptr // [device.Vector]
	buffers       []buffer     // [device.Buffer.ID]
	weightsOnHost []byte       // pinned, for weights on their way

	streamedExperts scratch // holds one layer's at a time

	invFreqs       []device.Vector // [rope]
	parts, weights driver.Ptr      // scratch; weights is the sampler's
	drawn          driver.Ptr      // [sub-batch][sampled row]
	kv             driver.Ptr
	pages          int
	states         driver.Ptr // [state][layer]

	sampleRows, sampleSlices driver.Ptr    // more of the sampler's scratch
	scales                   []layerScales // [layer], or nil

	assigning assigning

	packedScratch packedScratch
	expandedBytes int // the most that its expanded weights may take
}

type matrix struct {
	at              driver.Ptr
	outputs, inputs int // both padded

	// If any of its weights are quantised, it is in these parts instead.
	plain  []plainPart
	packed []packedPart
}

type buffer struct {
	values, operand driver.Ptr
	cols, stride    int32

	// A product that adds to a buffer leaves its result in delta. The next norm of
	// the buffer adds that, and the product's bias, on its own way over the rows.
	delta, deltaBias driver.Ptr
	deltaRows        int // 0 when nothing is waiting to be added

	// If there are divisors, each row of the operand has been divided by its own, so that float16 holds it.
	divisors driver.Ptr // [row]
	factors  driver.Ptr // room for those that a kernel chooses
}

func asBytes[T any](s []T) []byte {
	var element T
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(element)))
}

func (d *Device) allocateScratch() (err error) {
	d.matrices = []matrix{{}}
	d.vectors = []driver.Ptr{0}
	d.expandedBytes = device.MaxExpandedBytes
	d.weightsOnHost, err = d.gpu.AllocHost(uploadBytes)
	if err != nil {
		return err
	}
	c := &d.config
	var partFloats int
	for i, g := range c.Layout.Groups {
		partFloats = max(partFloats, d.batch.groups[i].split.maxParts()*g.KVHeads*tileVectors*(g.HeadDim+2))
	}
	for _, scratch := range []struct {
		at     *driver.Ptr
		floats int
	}{
		{&d.parts, partFloats},
		{&d.weights, roundUp(c.MaxSampled, padding) * roundUp(c.Vocab, padding)},
		{&d.sampleRows, roundUp(c.MaxSampled, padding) * int(unsafe.Sizeof(sampleRow{})) / 4},
		{&d.sampleSlices, roundUp(c.MaxSampled, padding) * ceilDiv(c.Vocab, sliceTokens) * int(unsafe.Sizeof(sampleSlice{})) / 4},
	} {
		*scratch.at, err = d.gpu.Alloc(4 * int64(scratch.floats))
		if err != nil {
			return err
		}
	}
	for _, rope := range d.ropes {
		frequencies, err := d.NewVector(rope.InvFreq)
		if err != nil {
			return err
		}
		d.invFreqs = append(d.invFreqs, frequencies)
	}
	if err := d.prepareAssign(); err != nil {
		return err
	}
	return d.uploadScales()
}

// send copies the start of d.weightsOnHost to the device, and waits until it may be filled again.
func (d *Device) send(dst driver.Ptr, bytes int) error {
	d.gpu.Upload(dst, d.weightsOnHost[:bytes], d.compute)
	d.gpu.WaitStream(d.compute)
	return d.gpu.Err()
}

// NewMatrix implements device.Memory.
func (d *Device) NewMatrix(source step.Matrix) (_ device.Matrix, err error) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	outputs, inputs := source.Shape()
	m := matrix{outputs: roundUp(outputs, padding), inputs: roundUp(inputs, padding)}
	if stack := quant.Parts(source); slices.ContainsFunc(stack, isQuantised) {
		err = d.uploadParts(&m, stack)
	} else {
		m.at, err = d.uploadPlain(source)
	}
	if err != nil {
		return 0, err
	}
	d.matrices = append(d.matrices, m)
	return device.Matrix(len(d.matrices) - 1), nil
}

// uploadPlain loads a matrix in 16 bits, with its padding.
func (d *Device) uploadPlain(source step.Matrix) (driver.Ptr, error) {
	at, err := d.gpu.Alloc(plainBytes(source))
	if err != nil {
		return 0, err
	}
	return at, d.sendPlain(at, source)
}

func plainBytes(source step.Matrix) int64 {
	rows, inputs := source.Shape()
	return 2 * int64(roundUp(rows, padding)) * int64(roundUp(inputs, padding))
}

func (d *Device) sendPlain(at driver.Ptr, source step.Matrix) error {
	rows, inputs := source.Shape()
	outputs, rowBytes := roundUp(rows, padding), 2*roundUp(inputs, padding)
	if rowBytes > uploadBytes {
		return fmt.Errorf("a matrix has %d inputs, and the limit is %d", inputs, uploadBytes/2)
	}
	for first := 0; first < outputs; first += uploadBytes / rowBytes {
		size := min(outputs-first, uploadBytes/rowBytes) * rowBytes
		if err := narrow(host.View[uint16](d.weightsOnHost[:size]), rowBytes/2, source, first, d.config.DType); err != nil {
			return err
		}
		if err := d.send(at+driver.Ptr(first*rowBytes), size); err != nil {
			return err
		}
	}
	return nil
}

// narrow fills dst with a matrix's rows from first on, in a 16-bit format, and with zeros beyond its edges.
func narrow(dst []uint16, stride int, source step.Matrix, first int, dtype step.DType) error {
	outputs, inputs := source.Shape()
	var group errgroup.Group
	for part, parts := 0, runtime.NumCPU(); part < parts; part++ {
		group.Go(func() error {
			values := make([]float32, inputs)
			for i := part; i < len(dst)/stride; i += parts {
				out := dst[i*stride:][:stride]
				clear(out)
				if first+i >= outputs {
					continue
				}
				source.ReadRow(first+i, values)
				for j, x := range values {
					if dtype == step.BFloat16 {
						out[j] = half.ToBFloat16(x)
					} else if math.Abs(float64(x)) >= 65520 {
						return fmt.Errorf("a weight of %g does not fit float16: use --dtype bfloat16, or --device cpu", x)
					} else {
						out[j] = half.ToFloat16(x)
					}
				}
			}
			return nil
		})
	}
	return group.Wait()
}

// NewVector implements device.Memory.
func (d *Device) NewVector(values []float32) (device.Vector, error) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	at, err := d.uploadAll(asBytes(values))
	d.vectors = append(d.vectors, at)
	return device.Vector(len(d.vectors) - 1), err
}

// uploadAll returns a copy of data on the device.
func (d *Device) uploadAll(data []byte) (driver.Ptr, error) {
	at, err := d.gpu.Alloc(int64(len(data)))
	if err != nil {
		return 0, err
	}
	return at, d.sendAll(at, data)
}

func (d *Device) sendAll(at driver.Ptr, data []byte) (err error) {
	for sent := 0; err == nil && sent < len(data); sent += uploadBytes {
		err = d.send(at+driver.Ptr(sent), copy(d.weightsOnHost, data[sent:]))
	}
	return err
}

// NewBuffer implements device.Memory.
func (d *Device) NewBuffer(rows, cols int, use device.Use) (_ device.Buffer, err error) {
	d.gpu.Enter()
	defer d.gpu.Leave()
	b := buffer{cols: int32(cols), stride: int32(roundUp(cols, padding))}
	elems := int64(roundUp(rows, padding)) * int64(b.stride)
	allocate := func(needed device.Use, bytes int64) (at driver.Ptr) {
		if err == nil && use&needed == needed {
			at, err = d.gpu.Alloc(bytes)
		}
		return at
	}
	b.values = allocate(device.Values, 4*elems)
	b.delta = allocate(device.Residual, 4*elems)
	b.operand = allocate(device.Operand, 2*elems)
	b.factors = allocate(device.Operand, 4*int64(roundUp(rows, padding)))
	if b.operand != 0 {
		d.gpu.Zero(b.operand, 2*elems, d.compute)
	}
	d.buffers = append(d.buffers, b)
	return device.Buffer{ID: len(d.buffers) - 1, Rows: rows}, err
}
