package scheduler

import (
	"context"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/pipeline/executor"
	"github.com/nearkv/nearkv/rworker/spawn"
	"github.com/nearkv/nearkv/scheduler/fleet"
)

// This file gives the fleet's leases their places, at start-up and then between steps, and takes them away.

// minRejoinGrace is how long, at least, requests that no longer fit wait for a worker.
const minRejoinGrace = time.Minute

// workers is the leases that an engine has taken from its fleet.
type workers struct {
	fleet         *fleet.Fleet
	leases        []*lease // at start-up, in the order of their places
	joins, losses uint64
	leftAt        time.Time // when a worker last went
	rejoinGrace   time.Duration
}

type lease struct {
	*fleet.Lease
	placed bool
	place  step.Place
}

func (w *workers) takeArrivals() {
	for _, l := range w.fleet.Arrivals() {
		w.leases = append(w.leases, &lease{Lease: l})
	}
}

func (w *workers) up() (count int) {
	for _, l := range w.leases {
		if l.placed && l.Err() == nil {
			count++
		}
	}
	return count
}

// changing reports whether a worker has come, is leaving or is lost.
func (w *workers) changing() bool {
	return slices.ContainsFunc(w.leases, func(l *lease) bool { return !l.placed || l.Leaving() || l.Err() != nil })
}

// expected reports whether a worker went so lately that it may well return.
func (w *workers) expected() bool { return !w.leftAt.IsZero() && time.Since(w.leftAt) < w.rejoinGrace }

func (e *Engine) addWorkers(ctx context.Context, s *settings) (pages []int, err error) {
	config := fleet.Config{
		Terms: step.Lease{
			Layout: e.setup.WorkerLayout(), MaxRows: s.MaxNumBatchedTokens, AreaBytes: e.executor.AreaBytes(),
			Timeout: s.WorkerTimeout, Silence: s.WorkerSilenceTimeout, Credentials: s.credentials(), NoSharedMemory: s.noSharedMemory,
		},
		Command: s.Command, Entries: s.addresses, Wait: s.WorkerWait, Resolver: s.resolver, Log: e.log,
	}
	if s.spawns {
		config.Children, err = e.children(s).Plan(&config.Terms, e.log)
		if err != nil {
			return nil, err
		}
	}
	e.workers.fleet, err = fleet.Start(ctx, config)
	if err != nil {
		return nil, err
	}
	e.workers.rejoinGrace = max(minRejoinGrace, s.WorkerWait)
	e.workers.takeArrivals()
	for _, l := range e.workers.leases {
		if err := e.place(l); err != nil {
			return nil, err
		}
		pages = append(pages, l.Pages())
	}
	return pages, nil
}

func (e *Engine) children(s *settings) fleet.Children {
	return fleet.Children{
		Demand:  spawn.Demand{Workers: s.children, Taken: s.deviceCPUs, NearGPU: e.backend.NearGPU()},
		KVBytes: s.KVMemory, UsefulPages: s.fullPages(e.setup.Layout, e.info.MaxModelLen),
		DeviceBytes: func(available int64) float64 {
			return e.backend.HostKVBytes(e.setup.Layout, e.setup.Layout.PoolPages(s.DeviceKVTokens), available)
		},
	}
}

// superviseWorkers ends start-up: from here on, workers come and go.
func (e *Engine) superviseWorkers() {
	var measure func(*fleet.Lease) (step.Costs, error)
	if e.controller != nil {
		setup := *e.setup // the loop changes its own
		measure = func(l *fleet.Lease) (step.Costs, error) { return executor.MeasureWorker(&setup, l, stopwatch()) }
	}
	e.workers.fleet.Supervise(measure, e.wake)
}

// place gives a lease a place in the executor.
func (e *Engine) place(l *lease) error {
	place, warning, err := e.executor.AddWorker(l.Lease)
	if err != nil {
		return err
	}
	if warning != nil {
		e.log.Warn("tensors take an extra copy on their way to this worker", zap.Stringer("worker", l), zap.Error(warning))
	}
	l.place, l.placed = place, true
	// Only a worker whose cores are its own may spin, and only then does its time overlap the device's.
	l.SetSpin(!e.sharesCores(l) && !e.sharesExpertCores(l) && l.Shared())
	e.noteSharedCores()
	return nil
}

func (e *Engine) sharesCores(l *lease) bool { return len(l.CPUs().Within(e.backend.Cores())) > 0 }

func (e *Engine) sharesExpertCores(l *lease) bool { return len(l.CPUs().Within(e.expertCores)) > 0 }

func (e *Engine) noteSharedCores() {
	e.setup.SharedCores = slices.ContainsFunc(e.workers.leases, e.sharesCores)
	e.setup.ExpertsShareCores = slices.ContainsFunc(e.workers.leases, e.sharesExpertCores)
}

// applyWorkerChanges brings the places up to date with the leases. It is called with the lock held, and no step running.
// Parked rows use the executor's places, so until those are done, no place changes hands.
func (e *Engine) applyWorkerChanges() {
	w := &e.workers
	for i := 0; i < len(w.leases); {
		l := w.leases[i]
		if !l.placed && l.Err() == nil && !e.executor.Parked() {
			e.join(l)
		}
		if l.placed && !e.core.Lost(l.place) {
			e.dropIfGone(l)
		}
		if l.Err() != nil && (!l.placed || e.core.Lost(l.place) && !e.executor.Parked()) {
			w.leases = slices.Delete(w.leases, i, i+1)
			e.retire(l)
		} else {
			i++
		}
	}
}

func (e *Engine) join(l *lease) {
	if err := e.place(l); err != nil {
		e.log.Error("the device has no memory to reach another worker", zap.Stringer("worker", l), zap.Error(err))
		l.End()
		return
	}
	e.core.Join(l.place, l.Pages())
	if e.controller != nil {
		e.controller.Join(l.place, l.Costs)
	}
	e.workers.joins++
	e.log.Info("a worker has joined", zap.Stringer("worker", l), zap.Int("tokens", e.setup.Layout.PoolTokens(l.Pages())))
}

// dropIfGone takes a lease's pages out of use if it has failed. One that is leaving is drained first.
func (e *Engine) dropIfGone(l *lease) {
	failure := l.Err()
	if failure == nil && !l.Leaving() {
		return
	}
	e.workers.leftAt = time.Now()
	if failure != nil {
		e.workers.losses++
		e.log.Error("lost a worker; its sequences are recomputed on the other workers, or else on the device", zap.Stringer("worker", l), zap.Error(failure))
	} else {
		drained := e.core.Drain(l.place)
		if !drained {
			return
		}
		l.End()
		e.log.Info("a worker has been drained, and has left", zap.Stringer("worker", l))
	}
	e.core.Lose(l.place)
	if e.workers.up() == 0 {
		e.log.Warn("no worker is left: serving on the device alone until one returns")
	}
}

// retire frees a lease's place, and gives the lease back to the fleet.
func (e *Engine) retire(l *lease) {
	if l.placed {
		e.executor.RemoveWorker(l.place)
		if e.controller != nil {
			e.controller.Leave(l.place)
		}
		e.noteSharedCores()
	}
	e.workers.fleet.Retire(l.Lease)
}
