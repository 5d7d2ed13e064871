package scheduler

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device/backend"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/pipeline/timeline"
)

var errClosed = errors.New("the engine has shut down")

// Engine serves one model. It is safe for concurrent use.
type Engine struct {
	loop
	backend     *backend.Backend
	deviceName  string
	expertCores host.CPUs        // none unless the host has experts
	contextNote string           // why the context is shorter than the model's, if it is
	timeline    *timeline.Writer // may be nil
	stopped     chan struct{}    // closed when run has ended
	release     func() error

	// The loop's lock guards these.
	work    sync.Cond // signalled when there is a request, a change of workers, or err
	workers workers
	err     error // why the engine no longer serves
}

// NewEngine loads a model, downloading it if need be, and starts its workers.
// ctx bounds only that. The caller must close the engine.
func NewEngine(ctx context.Context, config Config) (*Engine, error) {
	s, err := config.parse()
	if err != nil {
		return nil, err
	}
	return newEngine(ctx, s)
}

func newEngine(ctx context.Context, s *settings) (*Engine, error) {
	e, _, err := prepareEngine(ctx, s)
	if err != nil {
		return nil, err
	}
	e.superviseWorkers()
	go e.run()
	return e, nil
}

// run takes steps until the engine is closed or its device fails.
func (e *Engine) run() {
	defer close(e.stopped)
	unbind := e.executor.Bind()
	defer unbind()
	if e.draftModel != nil {
		defer e.draftModel.executor.Bind()()
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	var blockedAt time.Time // zero unless steps have been blocked since then
	for e.err == nil {
		progress, err := e.advance()
		switch {
		case err != nil:
			e.err = fmt.Errorf("the device failed: %w", err)
			e.log.Error("the engine has stopped", zap.Error(e.err))
			e.running = false // there is no waiting for it
		case progress == idle:
			e.work.Wait()
		case progress == blocked:
			blockedAt = cmp.Or(blockedAt, time.Now())
			e.pause(time.Since(blockedAt))
		default:
			blockedAt = time.Time{}
		}
	}
	if err := e.settle(); err != nil {
		e.log.Error("the device failed in its last step", zap.Error(err))
	}
	e.core.Abort(e.err)
}

// advance takes a step. Workers come and go only while none runs, so any such change first waits for the one that does.
func (e *Engine) advance() (progress, error) {
	e.workers.takeArrivals()
	if !e.running {
		e.applyWorkerChanges()
	} else if e.workers.changing() {
		return ran, e.settle()
	}
	e.core.AwaitsWorkers = e.workers.expected()
	return e.step()
}

// pause lets go of the lock, for whoever can unblock a request. A mask comes
// within a millisecond or two, and a lost worker only after many seconds.
func (e *Engine) pause(blockedFor time.Duration) {
	e.mu.Unlock()
	defer e.mu.Lock()
	if blockedFor < 10*time.Millisecond {
		runtime.Gosched()
	} else {
		time.Sleep(2 * time.Millisecond)
	}
}

// wake ends run's wait for work.
func (e *Engine) wake() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.work.Signal()
}

// Close fails the requests that are still open, stops the child workers and frees the model.
func (e *Engine) Close() error {
	e.mu.Lock()
	e.err = cmp.Or(e.err, errClosed)
	e.work.Signal()
	e.mu.Unlock()
	e.workers.fleet.End()
	<-e.stopped
	return e.release()
}

// free gives back as much as start has taken.
func (e *Engine) free() (err error) {
	// The device goes first: it may have pinned the workers' areas.
	if e.backend != nil {
		err = e.backend.Close()
	}
	if e.workers.fleet != nil {
		e.workers.fleet.Close()
	}
	if e.timeline != nil {
		err = errors.Join(err, e.timeline.Close())
	}
	return err
}

// Err is nil while the engine can serve requests.
func (e *Engine) Err() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err
}
