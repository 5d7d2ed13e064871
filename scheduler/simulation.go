package scheduler

import (
	"context"
	"errors"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
	"github.com/nearkv/nearkv/scheduler/core"
)

// Simulation is an engine's loop on simulated hardware, in virtual time. It has no goroutine:
// one caller submits requests and takes the steps. It is for nearkv's own planner, and may change.
type Simulation struct {
	loop
	*sim.Clock
	rig     *sim.Rig
	device  *sim.Device
	gpu     *sim.GPU // the device, if it is one
	workers []*sim.Worker
}

// Simulate is for nearkv's own planner. The config must give the device's pool, the
// longest request and the rows of a step. The rig, and not Config.Workers, gives the workers.
// Only a GPU has experts on the host, and only those that the config names.
func Simulate(config Config, m *model.Config, rig *sim.Rig) (*Simulation, error) {
	v, err := newSimulation(config, m, rig)
	if err != nil {
		return nil, err
	}
	return v, v.calibrate()
}

func newSimulation(config Config, m *model.Config, rig *sim.Rig) (*Simulation, error) {
	config.LoadFormat = "dummy"
	s, err := config.parse()
	if err != nil {
		return nil, err
	}
	if s.speculation.Drafters.Has(step.DraftModel) {
		return nil, errors.New("--speculative-config: a draft model cannot be simulated")
	}
	m, err = s.withMTP(m)
	if err != nil {
		return nil, err
	}
	v := &Simulation{Clock: sim.NewClock(rig.Seed), rig: rig}
	if err := v.setUp(context.Background(), s, "", m, v, v.Now); err != nil {
		return nil, err
	}
	v.device.Acceptance = rig.Acceptance
	v.core.AssumedMatch = &core.AssumedMatch{Token: sim.Guess, Acceptance: rig.Acceptance}
	v.device.LayerWeights = float64(m.Vocab*m.Hidden) / v.setup.HeadShare
	return v, nil
}

func (v *Simulation) defaultDType(step.DType) step.DType { return v.rig.DType }

func (v *Simulation) openDevice(config device.Config, _ int64) (device.Device, error) {
	v.device = sim.Open(v.rig.Card, v.Clock, config)
	if v.rig.Card.Overheads == nil {
		return v.device, nil
	}
	v.gpu = v.device.AsGPU()
	v.gpu.ThroughHost = v.rig.ThroughHost
	return v.gpu, nil
}

func (v *Simulation) placeExperts(s *settings, config *model.Config, weights *model.Weights, described device.Config) (model.Split, error) {
	return model.Splits(config, weights, described.DType, s.experts.streams)[min(s.experts.layers, config.Layers)], nil
}

func (v *Simulation) openHost(*settings, device.Config) (device.Host, error) {
	return sim.NewHostExperts(v.rig.Experts, v.device), nil
}

func (v *Simulation) addWorkers(_ context.Context, s *settings) (pages []int, _ error) {
	v.setup.SharedCores, v.setup.ExpertsShareCores = v.rig.SharedCores, v.split.Mixtures > 0 && !v.rig.ExpertsApart
	layout := v.setup.WorkerLayout()
	for _, host := range v.rig.Hosts {
		w := sim.NewWorker(host.Processor, v.Clock, layout, int(min(host.KVBytes/layout.PageBytes(), int64(s.fullPages(layout, s.MaxModelLen)))), v.executor.AreaBytes())
		w.Latency, w.Link = host.Latency, host.Link
		w.TakesTurns = v.rig.SharedCores
		if _, _, err := v.executor.AddWorker(w); err != nil {
			return nil, err
		}
		v.workers = append(v.workers, w)
		pages = append(pages, w.Pages())
	}
	return pages, nil
}

// calibrate adds the controller, if one is needed.
func (v *Simulation) calibrate() error {
	if !v.needsController() {
		return nil
	}
	costs, err := v.executor.Calibrate(step.PageID(v.devicePages()))
	if err == nil {
		v.addController(costs)
	}
	return err
}

// Submit queues a request, or returns a *step.RefusedError if the pools can never hold it.
func (v *Simulation) Submit(request *step.Request) error {
	pages, _ := v.core.Capacity(v.core.Home())
	limit := len(request.Prompt) + request.MaxTokens
	if room := v.setup.Layout.Longest(pages, limit); limit > room {
		return tooLong(limit, room, "the request has %d tokens, but the KV pools hold %d", limit, room)
	}
	v.core.Submit(request, limit)
	return nil
}

// Step takes one step, or reports that no request is left.
func (v *Simulation) Step() (bool, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.gpu != nil && v.core.Len() > 0 {
		v.gpu.Plan()
	}
	progress, err := v.step()
	return progress != idle, err
}

// Stats returns the counters, without the error of the predictions.
func (v *Simulation) Stats() step.Stats {
	stats := v.core.Stats()
	stats.Times = v.ledger.times
	return stats
}
