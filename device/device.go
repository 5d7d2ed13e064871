package device

import (
	"math"
	"slices"

	"github.com/nearkv/nearkv/internal/quant"
	"github.com/nearkv/nearkv/internal/step"
)

// Config is what a device must know of a model before it takes any weights.
type Config struct {
	Layout     *step.Layout
	DType      step.DType // of the matrices
	Vocab      int
	MaxRows    int // in a batch
	MaxSampled int // rows of a batch that yield a token
	NormEps    float32
	Ropes      []*step.Rope // [layer]; nil where there is none. Layers with one pointer share their angles
	// KVScales is [layer], or nil if all are 1. The Layout has the pool's format, which is fp16 or FP8.
	KVScales []step.KVScales
	// Encodings are those of the quantised matrices, so that their kernels can be checked before any is loaded.
	Encodings []quant.Encoding
	// Routing is that of the layers that have experts, for the same check. It is zero if none has.
	Routing Routing
	// Delta is the layers that have a recurrent state. They are not among the Layout's.
	Delta step.DeltaShape
}

// Routing is how a Mixture chooses among its experts.
type Routing struct {
	Experts, Chosen int
	Renormalised    bool
	GeGLU           bool // its experts have that activation, and Scales
}

// ShareRead returns the share of a layer's experts that so many rows choose, if they choose evenly and independently.
// That is exact for one row. For more it is too high, since real routers have favourites.
func (r Routing) ShareRead(rows int) float64 {
	return 1 - math.Pow(1-float64(r.Chosen)/float64(r.Experts), float64(rows))
}

// MaxExpandedBytes bounds the quantised weights that a GPU holds in 16 bits at a time, to multiply many rows by them.
const MaxExpandedBytes = 128 << 20

// DistinctRopes returns each rotary embedding once, and for each layer its index among them, or -1.
func (c *Config) DistinctRopes() (ropes []*step.Rope, byLayer []int) {
	byLayer = slices.Repeat([]int{-1}, c.Layout.Layers())
	for layer, rope := range c.Ropes {
		if rope != nil && !slices.Contains(ropes, rope) {
			ropes = append(ropes, rope)
		}
		byLayer[layer] = slices.Index(ropes, rope)
	}
	return ropes, byLayer
}

// Matrix names weights on a device. The zero value is none.
type Matrix int32

// Vector names a bias or a norm's weight on a device. The zero value is none.
type Vector int32

// Buffer names rows of activations on a device. Only Copy takes one whose Row is not 0.
type Buffer struct{ ID, Row, Rows int }

// First returns the buffer's first n rows.
func (b Buffer) First(n int) Buffer { return b.Slice(0, n) }

// Slice returns n rows, from the given one on.
func (b Buffer) Slice(row, n int) Buffer { return Buffer{ID: b.ID, Row: row, Rows: n} }

// Pages names one layer of some pages on a device.
type Pages struct {
	Layer    int
	IDs      []step.PageID
	Buffered bool // they are in the stream buffer, which every layer uses in turn
	// Partial lists those whose last tokens have no KV. ReadPages repeats the first token there, as Shape.Pad does.
	Partial []PartialPage
}

// PartialPage is one of some pages that has KV for only its first tokens.
type PartialPage struct{ Index, Tokens int }

// Use says what a buffer is for, so that a device can keep each in a format of its own.
type Use uint8

// The uses of a buffer, which combine.
const (
	// Values are float32. Every operation but those named below reads and writes them.
	Values Use = 1 << iota
	// Operand is what MatMul reads. Norm and Activate write only that, and Attend and Merge write both.
	Operand
	// Residual is values that MatMul adds to.
	Residual = 1<<iota | Values
)

// Linear is a dense layer.
type Linear struct {
	Weight Matrix
	Bias   Vector
}

// Norm is an RMS norm, or a layer norm if it has a bias.
type Norm struct{ Weight, Bias Vector }

// HeadNorms is what Store does to each head before the rotary embedding. The zero value does nothing.
type HeadNorms struct {
	Q, K, V Vector // the weights of an RMS norm, where there is one
	// KeysAsValues says that the rows have no values yet: those start as copies of the keys.
	KeysAsValues bool
}

// Activation is the function within an MLP. A gated one takes the gate and up, which are the halves of its input.
type Activation uint8

// The activations. GELU is its tanh approximation.
const (
	SwiGLU Activation = iota // silu(gate) * up
	GeGLU                    // gelu(gate) * up, which may pass the range of float16. Only MatMul may read it
	GELU                     // has no gate
)

// Event marks a point in a device's queue.
type Event uint64

// Device is a Queue with its Memory. One goroutine at a time may use it.
type Device interface {
	Memory
	Queue
	// Name describes the hardware, for logs and results.
	Name() string
	// Close waits for the queue, and frees everything.
	Close() error
}

// Memory allocates on a device. All of it lasts until the device is closed.
type Memory interface {
	// NewMatrix keeps each of its quant.Parts that is a quant.Matrix packed, and the others in the Config's DType.
	NewMatrix(weights step.Matrix) (Matrix, error)
	// NewExperts keeps each matrix as NewMatrix would.
	NewExperts(mixture Mixture) (Experts, error)
	NewVector(values []float32) (Vector, error)
	NewBuffer(rows, cols int, use Use) (Buffer, error)
	// NewView returns some columns of a buffer of Values. Only Assign takes views, and NormValues those of buffers that are equally wide.
	NewView(of Buffer, first, cols int) Buffer
	// NewStaging returns host memory for Export, Add, Merge, ReadPages and WritePages.
	NewStaging(elems int) ([]float32, error)
	// Adopt makes the caller's memory usable as staging, until it is disowned or the device is closed.
	Adopt(memory []byte) error
	// Disown undoes an Adopt that succeeded. The queue must be empty.
	Disown(memory []byte)
	// SparePages returns how many KV pages the device would choose to hold. A device
	// that cannot tell what a step takes first calls rehearse, which runs the largest
	// step, without pages.
	SparePages(rehearse func() error) (int, error)
	// NewStates sets up so many recurrent states, whose contents are undefined. It is called at most once, before NewPages.
	NewStates(count int) error
	// NewPages sets up the KV pool, and the stream buffer: room for some pages of one layer,
	// through which KV on workers passes. It is called once, after every allocation but those for staging.
	NewPages(pages, streamPages int) error
}

// Queue runs operations in order. Each one covers the rows of its destination.
type Queue interface {
	// Begin gives a batch an index, a small number, and uses it. Operations on the
	// last batch of that index must have ended, and this one must not change until its own have.
	Begin(index int, batch *step.Batch)
	// Use makes the batch of an index the one that later operations work on.
	Use(index int)
	// Embed sets each row to its token's row of tokens, plus its position's row
	// of positions if there are any.
	Embed(dst Buffer, tokens, positions Matrix)
	// Scale multiplies every value by a factor. With 0 it clears them, even those that are not finite.
	Scale(rows Buffer, factor float32)
	// SoftCap replaces every value by limit * tanh(value / limit).
	SoftCap(rows Buffer, limit float32)
	// Assign sets dst to src, which is as wide. If dst is an Operand, only MatMul may read it, and it holds up to 64 times the range of float16.
	Assign(dst, src Buffer)
	// Norm normalises each row.
	Norm(dst, src Buffer, norm Norm)
	// NormValues sets dst to the RMS norm of each row of another buffer, or adds that to dst. Unlike Norm, it writes Values.
	NormValues(dst, src Buffer, weight Vector, add bool)
	// MatMul sets dst to linear of the leading columns of src, or adds that to dst.
	// Without a bias and without adding, dst may have more columns, which become undefined.
	MatMul(dst, src Buffer, linear Linear, add bool)
	// Mix adds to each row of dst, a Residual, the weighted outputs of the experts that its scores choose, for its row of src, an Operand.
	// An expert that no row chose is not read. A row with a score that is not finite gets NaN, and leaves the other rows as they would be.
	Mix(dst, src, scores Buffer, experts Experts)
	// Store applies the norms and then the rotary embedding, if the layer has one, in place. It then appends the
	// keys and values to the device's spans, as step.Query says. For a streamed batch, it only appends. In a layer that
	// stores no KV, it appends nothing, and the rows' keys and values may hold anything.
	//
	// With KVScales, it divides the keys and values in qkv by theirs before it appends, and multiplies
	// each query by its keys'. Workers, Attend and Merge therefore need no scales. FP8 is rounded
	// from those float32 numbers in one step, as half.Float8 does it.
	Store(qkv Buffer, layer int, norms HeadNorms)
	// Attend attends over the device's spans. Every row of a query gets a partial
	// result in out, which is empty if the query has no span.
	Attend(out, qkv Buffer, layer int)
	// Export copies the given rows of src to staging, packed.
	Export(staging []float32, src Buffer, rows []int32)
	// ExportOperand is Export for an Operand, whose values are as MatMul would read them.
	ExportOperand(staging []float32, src Buffer, rows []int32)
	// Add adds packed rows from staging to the given rows of dst.
	Add(dst Buffer, staging []float32, rows []int32)
	// Merge folds a layer's packed partial results from staging into the given rows of out.
	Merge(out Buffer, layer int, staging []float32, rows []int32)
	// Fold is Merge for partial results in the same rows of another buffer.
	Fold(out, src Buffer, layer int, rows []int32)
	// FinishAttention completes a layer's attention output, once all is merged, and writes both uses of out. It multiplies each head by
	// the scale of its values, if there are KVScales. sinks, if there are any, has a score for each head, which takes its share
	// of the softmax and has no value. The log-sum-exps stay as they were.
	FinishAttention(out Buffer, layer int, sinks Vector)
	// Activate sets dst to an activation of src.
	Activate(dst, src Buffer, activation Activation)
	// Gate sets dst, an Operand, to the leading columns of src times the sigmoid of gates. With add, it adds
	// that to dst, a Residual. gates has as many columns as dst, or one for all.
	Gate(dst, src, gates Buffer, add bool)
	// DeltaNet sets dst, an Operand, to a layer's output for src, which is laid out as step.DeltaShape says. The runs cover
	// the rows, and must not change until it has ended. scratch is Values, with a column for each channel.
	DeltaNet(dst, scratch, src Buffer, layer DeltaLayer, runs []step.Run)
	// Gather sets dst to the batch's sampled rows of src.
	Gather(dst, src Buffer)
	// Copy sets dst to src, which is as wide and has the same uses, at the speed of the device's memory.
	Copy(dst, src Buffer)
	// ReadPages copies pages to staging, in the layout of step.Shape.
	ReadPages(staging []uint16, pages Pages)
	// WritePages is the reverse of ReadPages.
	WritePages(staging []uint16, pages Pages)
	// Sample fills the batch's Samples from a row of logits each.
	Sample(logits Buffer)
	// Then has task called once the operations before it have ended. Later ones need not wait for it.
	Then(task func())
	// Await has task called, and holds later operations until it has returned.
	// All tasks are called in order, one at a time, on any goroutine.
	Await(task func())
	// Record starts the queued operations if they have not started, and returns
	// an event for their end.
	Record() Event
	// Wait blocks until an event has passed. An error means that the device is unusable.
	Wait(event Event) error
}
