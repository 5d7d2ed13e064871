package weights

import (
	"fmt"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

// Source holds a model's tensors.
type Source interface {
	// Names lists the stored tensors, in order.
	Names() []string
	// Same reports whether two stored tensors are copies of one another.
	Same(a, b string) bool
	// Read returns a tensor, which may be read until Close, and the format that it is stored in.
	Read(Tensor) (step.Matrix, step.DType, error)
	// Close frees the source. Calling it again does nothing.
	Close() error
}

// Mapped is a source whose tensors are in mapped files.
type Mapped interface {
	// DropPages takes what has been read out of the process's resident memory. It can still be read again.
	DropPages()
}

// Tensor describes a tensor that a model needs.
type Tensor struct {
	Name       string
	Rows, Cols int // as it is read
	Layout     Layout
	Kind       Kind
	// Alternating says that the two halves of its outputs are stored in turns. A Source reads them so, and Separate parts them.
	Alternating bool
	// LessOne says that safetensors hold each value minus 1, as they do for Gemma 3's norms. Every Source gives the values themselves.
	LessOne bool
	// LogRate says that GGUF holds minus the exponential of each value. Every Source gives the values themselves.
	LogRate bool
	// Taps, if it is not 0, says that a Vector is the filters of a depthwise convolution, stored as [Cols/Taps][1][Taps].
	Taps int
	// Mean and Deviation are those of the random values that can stand in for it.
	Mean, Deviation float64
}

func (t Tensor) isMatrix() bool { return t.Layout == RowMajor || t.Layout == Transposed }

// Quantisable reports whether a tensor is quantised with the rest of its model. A router is only if it is stored so.
func (t Tensor) Quantisable() bool { return t.isMatrix() && t.Kind != Router }

// Kind sets apart the matrices that not every token goes through, and routers.
type Kind uint8

// The kinds.
const (
	Dense      Kind = iota // any other tensor
	Router                 // it scores the experts
	Expert                 // it is read only for the tokens that choose its expert
	Table                  // an embedding, or the head
	LayerTable             // the per-layer embeddings
)

// Layout is how a tensor is stored.
type Layout uint8

// The layouts.
const (
	RowMajor   Layout = iota // [Rows][Cols]
	Transposed               // [Cols][Rows]
	Vector                   // [Cols], and is read as one row
	Broadcast                // one number or Cols of them, in any shape, and is read as one row of Cols
)

// UseOneModel is the advice for tensors that do not fit a configuration.
const UseOneModel = "check that config.json and the weights are of the same model"

// isEmptyNorm finds a norm of zeros, which would silence all that follows it. Some downloaders
// make a file of the full size first, and norms lie throughout one, so most large holes take one in.
func isEmptyNorm(t Tensor, stored []byte) bool {
	return t.Layout == Vector && strings.HasSuffix(t.Name, ".weight") && allZero(stored)
}

func errEmptyNorm(name string) error {
	return fmt.Errorf("the tensor %s holds only zeros, as in a file that is still being downloaded: let that finish, or download it again", name)
}
