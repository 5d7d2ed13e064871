package network

import (
	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// Builder is a family's reading of one configuration.
type Builder interface {
	// Build may be called many times, and asks for the same tensors each time.
	Build(*Loader) *Network
}

// Network is a model's forward pass.
type Network struct {
	// Embed queues the residual stream of the batch's tokens.
	Embed func(q device.Queue, hidden device.Buffer)
	// LayerInputs, if there are any, queues Rows.Inputs. It runs right after Embed, on the same rows.
	LayerInputs Block
	// Stages run in order. Each but the last ends in a hand-off.
	Stages []Stage
	// Head queues the logits of some rows of the residual stream, which it may overwrite.
	Head func(q device.Queue, logits, hidden device.Buffer)
	// MTP is nil unless the configuration loads one.
	MTP *MTP
}

// MTP is a head for multi-token prediction: a network of one layer, which also takes the hidden state before each row's token.
// It attends as one of the model's layers does, and with that one's KV scales, but to KV of its own.
type MTP struct {
	Network
	// Previous has those hidden states. Head replaces each by the row's own.
	Previous device.Buffer
	// Finish sets Final to the model's hidden states, given its residual stream after the last stage.
	Finish func(q device.Queue, hidden device.Buffer)
	Final  device.Buffer
}

// Stage is what the device does between two hand-offs.
type Stage struct {
	Blocks    []Block
	Attention *Attention // the hand-off that follows; nil after the last stage
}

// Block queues a part of the network, such as an MLP.
type Block func(q device.Queue, rows Rows)

// Rows is the activations that outlive a stage. Its buffers have the same rows.
type Rows struct {
	Hidden        device.Buffer // the residual stream
	QKV, Attended device.Buffer // the next attention's input and the last one's output, laid out as their step.Shapes say
	Runs          []step.Run    // the rows of each sequence, if the model has recurrent layers
	Inputs        *Sliced       // what each layer takes from a row's token, if the model has that. Its buffers have all their rows
}

// Sliced is a buffer with a view for each layer.
type Sliced struct {
	All    device.Buffer
	Layers []device.Buffer
}

// Attention is the hand-off that turns Rows.QKV into Rows.Attended.
type Attention struct {
	Layer int // of the KV cache; a network attends in each, in order
	Norms device.HeadNorms
	Sinks device.Vector // [head]: a score that takes its share of the softmax, and has no value; if there are any
}

// Add appends blocks to the last stage.
func (n *Network) Add(blocks ...Block) {
	if len(n.Stages) == 0 {
		n.Stages = []Stage{{}}
	}
	last := &n.Stages[len(n.Stages)-1]
	last.Blocks = append(last.Blocks, blocks...)
}

// Attend ends the last stage with attention, and starts the next.
func (n *Network) Attend(a Attention) {
	n.Stages[len(n.Stages)-1].Attention = &a
	n.Stages = append(n.Stages, Stage{})
	n.Add(func(q device.Queue, rows Rows) { q.FinishAttention(rows.Attended, a.Layer, a.Sinks) })
}
