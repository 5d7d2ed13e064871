package sweep

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/bench/results"
	"github.com/nearkv/nearkv/internal/host"
)

// measure makes one run, on the last run's server if that has the same engine.
func (s *sweep) measure(ctx context.Context, r run, p *results.Point) (err error) {
	if err := s.useEngine(ctx, r.engine); err != nil {
		return err
	}
	defer func() {
		if err != nil {
			err = s.server.explain(ctx, err)
		}
	}()
	s.meter.doing(fmt.Sprint("measuring ", r.strategy, ", ratio ", r.ratio))
	if err := s.server.resetCache(ctx); err != nil {
		return err
	}
	var result *load.Result
	if r.threads == 0 {
		result, err = s.send(ctx, r.load.cfg)
	} else {
		result, p.NeighbourSpeed, err = s.sendBesideNeighbour(ctx, r)
	}
	if err != nil {
		return err
	}
	p.Failed = result.Failed
	if result.Completed == 0 {
		return cmp.Or(result.Err(), errors.New("the load has no request"))
	}
	down, err := s.server.workersDown(ctx)
	if err != nil {
		return err
	} else if down > 0 {
		return fmt.Errorf("workers were down as the run ended (%d): see %s", down, logName)
	}
	p.Record(result)
	p.SpeculativeConfig = r.speculation(s.cfg.ServeFlags)
	if result.Failed > 0 {
		p.Warnings = append(p.Warnings, result.Err().Error())
	}
	if !s.store.Hardware.GPU {
		p.PowerWatts = nil // the stand-in driver's would pass for a card's
	}
	return nil
}

// useEngine leaves a warm server. If that failed for the last run, it is not tried again for this one.
func (s *sweep) useEngine(ctx context.Context, e engine) error {
	if e != s.engine || s.startErr == nil && (s.server == nil || s.server.alive.Err() != nil) {
		s.stopServer()
		s.engine, s.startErr = e, s.start(ctx, e)
	}
	return s.startErr
}

func (s *sweep) stopServer() {
	if s.server != nil {
		s.server.stop()
		s.server = nil
	}
}

func (s *sweep) start(ctx context.Context, e engine) (err error) {
	s.meter.doing("starting a server")
	args := slices.Concat([]string{"serve", "--host=127.0.0.1", "--port=0"}, e.args(s.cfg.ServeFlags), s.model.args)
	_, _ = fmt.Fprintln(s.store.log, "\n$ nearkv", strings.Join(results.Redact(args), " "))
	s.server, err = startServer(ctx, slices.Concat(s.cfg.Command, args), s.key, s.store.log)
	if err != nil {
		return err
	}
	s.meter.doing("warming up")
	warmUp := s.warmUp
	result, err := s.send(ctx, warmUp)
	if err != nil { // If the pools are too small for the load, its own run explains that better.
		warmUp.InputTokens, warmUp.OutputTokens = 1, 1
		result, err = s.send(ctx, warmUp)
	}
	if err == nil && result.Server == nil {
		err = fmt.Errorf("the server did not describe its device: %s", strings.Join(result.Warnings, "; "))
	}
	if err != nil {
		return s.server.explain(ctx, fmt.Errorf("warm up: %w", err))
	}
	if err := s.store.meet(result.Server); err != nil {
		return err
	}
	s.neighbourCores = neighbourCores(host.This(), s.axes, nearGPU(host.This(), result.Server))
	return nil
}

// nearGPU finds the CPUs beside a server's GPU without opening that, which would take some of its memory.
func nearGPU(m *host.Machine, server *load.Server) (cpus host.CPUs) {
	if results.HardwareOf(server.Device).Backend == "" {
		return nil
	}
	for _, node := range m.Nodes {
		if server.GPU != nil && slices.Contains(server.GPU.NUMANodes, node.ID) {
			cpus = append(cpus, node.CPUs...)
		}
	}
	if len(cpus) == 0 {
		return m.Allowed
	}
	slices.Sort(cpus)
	return cpus
}

// send runs a load to its end, or returns an error.
func (s *sweep) send(ctx context.Context, cfg load.Config) (*load.Result, error) {
	ctx, cancel := s.server.whileAlive(ctx)
	defer cancel()
	if limit := s.cfg.RunTimeout; limit > 0 {
		ctx, cancel = context.WithTimeoutCause(ctx, limit, fmt.Errorf("it took longer than --run-timeout %v", limit))
		defer cancel()
	}
	cfg.BaseURL, cfg.APIKey = s.server.url, s.key
	result, err := load.Run(ctx, cfg, io.Discard)
	return result, cmp.Or(context.Cause(ctx), err)
}

// sendBesideNeighbour also returns the neighbour's speed in the run, over its speed beside the idle server just before.
func (s *sweep) sendBesideNeighbour(ctx context.Context, r run) (_ *load.Result, speed *float64, err error) {
	h, err := startNeighbour(host.This(), s.neighbourCores, r.threads)
	if err != nil {
		return nil, nil, fmt.Errorf("--interference: %w", err)
	}
	time.Sleep(aloneTime)
	start := time.Now()
	result, err := s.send(ctx, r.load.cfg)
	end := time.Now()
	history, stopErr := h.stop()
	err = errors.Join(err, stopErr)
	if err != nil {
		return nil, nil, err
	}
	// The load begins only once its trace is read and its trial request is answered.
	length := time.Duration(result.DurationSeconds * float64(time.Second))
	if alone := history.speed(start, aloneTime); alone > 0 && length > 0 {
		speed = new(history.speed(end, length) / alone)
	}
	return result, speed, nil
}
