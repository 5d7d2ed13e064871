package network

import "github.com/nearkv/nearkv/device"

// GatedMLP sets dst to an MLP's output for src, an Operand, or adds that to dst.
type GatedMLP func(q device.Queue, dst, src device.Buffer, add bool)

// GatedMLPs returns a loader of MLPs of one width, which share their scratch buffers. It takes what their tensors' names start with.
func (l *Loader) GatedMLPs(width int, activation device.Activation, bias bool) func(at string) GatedMLP {
	hidden, gateUp, activated := l.Config.Hidden, l.Scratch(2*width, device.Values), l.Scratch(width, device.Operand)
	return func(at string) GatedMLP {
		up := l.Linear(
			Projection{Name: at + "gate_proj", Outputs: width, Inputs: hidden, Bias: bias},
			Projection{Name: at + "up_proj", Outputs: width, Inputs: hidden, Bias: bias})
		down := l.Linear(Projection{Name: at + "down_proj", Outputs: hidden, Inputs: width, Bias: bias, Role: Residual})
		return func(q device.Queue, dst, src device.Buffer, add bool) {
			n := dst.Rows
			q.MatMul(gateUp.First(n), src, up, false)
			q.Activate(activated.First(n), gateUp.First(n), activation)
			q.MatMul(dst, activated.First(n), down, add)
		}
	}
}
