package executor

import (
	"slices"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/internal/step"
)

// Follower is a drafter that needs the model's hidden states.
type Follower interface {
	// Follow queues its work on the residual stream that some chunks have left after the last stage. The queue is empty. It may
	// begin batches of any index but the second sub-batch's, and overwrite the first's activations. Its work counts as the step's.
	Follow(chunks []*step.Chunk, hidden device.Buffer)
}

// Lead has f follow every later step that has a chunk which may draft. No such step is Unattended.
func (e *Executor) Lead(f Follower) { e.follower = f }

// follow is for a sub-batch whose last stage has been queued. The first has to be followed first.
func (e *Executor) follow(s *subBatch) error {
	if e.follower == nil || !slices.ContainsFunc(s.chunks, func(chunk *step.Chunk) bool { return chunk.MayDraft }) {
		return nil
	}
	e.latest.unattended = false
	if err := e.catchUp(); err != nil {
		return err
	}
	e.follower.Follow(s.chunks, s.Hidden)
	return nil
}
