package scheduler

import (
	"context"
	"errors"

	"github.com/nearkv/nearkv/scheduler/calibration"
)

// Profile is for nearkv's own planner. It sets an engine up, and returns the median of some calibrations.
func Profile(ctx context.Context, config Config, rounds int) (_ *calibration.Profile, err error) {
	s, err := config.parse()
	if err != nil {
		return nil, err
	}
	e, model, err := prepareEngine(ctx, s)
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, e.release()) }()
	if !e.offloads {
		return nil, errors.New("a calibration times workers too, and these flags use none: drop --workers none, --offload-ratio 0 and --strategy gpu-only")
	}
	defer context.AfterFunc(ctx, e.workers.fleet.End)()
	profile, err := e.deployment(model).Profile(e.executor, rounds)
	if err != nil {
		return nil, errors.Join(ctx.Err(), err)
	}
	return profile, nil
}
