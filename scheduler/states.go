package scheduler

import (
	"cmp"
	"fmt"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/scheduler/core"
)

// This file divides a device's spare memory between KV and the recurrent states of a model that has them.

// LeastStates is a running sequence's state, and a snapshot to start it from.
const LeastStates = 2

// StateBudget is how many recurrent states a device holds, and how many sequences can then run. The other states are snapshots, and spares for drafts.
type StateBudget struct{ States, Sequences int }

// BudgetStates is for nearkv's own planner. It returns what an engine would choose, given the bytes of one
// state, and the device's room for states and KV. If the config sizes the KV pool, the room is what that leaves.
func BudgetStates(config Config, stateBytes, roomBytes int64) (StateBudget, error) {
	s, err := config.parse()
	if err != nil {
		return StateBudget{}, err
	}
	return s.budgetStates(stateBytes, roomBytes)
}

func (s *settings) budgetStates(stateBytes, roomBytes int64) (StateBudget, error) {
	share, fix := roomBytes/2, "raise "+s.poolFlag+", or lower --max-num-batched-tokens"
	if s.DeviceKVTokens != 0 {
		share, fix = roomBytes, "lower --device-kv-tokens"
	}
	if roomBytes < LeastStates*stateBytes {
		return StateBudget{}, fmt.Errorf("this model needs at least %d recurrent states of %s each, and the device has %s left for them: %s",
			LeastStates, host.FormatBytes(stateBytes), host.FormatBytes(max(0, roomBytes)), fix)
	}
	states := max(LeastStates, int(share/stateBytes))
	if s.NoEnablePrefixCaching {
		useful := s.MaxNumSeqs
		if s.speculation.Drafters != 0 { // a sequence drafts with a spare one
			useful *= 2
		}
		return StateBudget{States: min(states, useful), Sequences: min(states, s.MaxNumSeqs)}, nil
	}
	states = min(states, core.UsefulStates(s.MaxNumSeqs))
	return StateBudget{States: states, Sequences: min(s.MaxNumSeqs, states-max(1, states/4))}, nil
}

// allocateStates comes before the KV pool is sized. It lowers MaxNumSeqs to as many as have room.
func (l *loop) allocateStates(s *settings, dev device.Device, stateBytes int64, h hardware) error {
	budget, err := h.stateBudget(s, dev, stateBytes)
	if err != nil {
		return err
	}
	sizes := []zap.Field{zap.Int("states", budget.States), zap.String("size", host.FormatBytes(int64(budget.States)*stateBytes))}
	if budget.Sequences < s.MaxNumSeqs {
		l.log.Warn("the recurrent states limit how many requests run at once; if requests are short, a smaller --device-kv-tokens leaves them more memory",
			append(sizes, zap.Int("max_num_seqs", budget.Sequences), zap.Int("asked", s.MaxNumSeqs))...)
	} else {
		l.log.Info("recurrent states", sizes...)
	}
	s.MaxNumSeqs, l.setup.States = budget.Sequences, budget.States
	return dev.NewStates(budget.States)
}

func (e *Engine) stateBudget(s *settings, dev device.Device, stateBytes int64) (StateBudget, error) {
	pages, err := dev.SparePages(e.executor.Rehearse)
	if err != nil {
		return StateBudget{}, err
	}
	switch {
	case s.DeviceKVTokens == 0:
	case e.backend.IsGPU():
		pages -= e.setup.Layout.PoolPages(s.DeviceKVTokens)
	default: // the CPU device's pool may take any of the host's memory, and not only what is spare
		pages /= 2
	}
	return s.budgetStates(stateBytes, int64(pages)*e.backend.PageBytes(e.setup.Layout))
}

func (v *Simulation) stateBudget(s *settings, _ device.Device, stateBytes int64) (StateBudget, error) {
	return s.budgetStates(stateBytes, int64(cmp.Or(v.rig.States, core.UsefulStates(s.MaxNumSeqs)))*stateBytes)
}
