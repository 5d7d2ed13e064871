package step

import "context"

// Service is a running engine, as the HTTP server and the command line see it.
// Its methods are safe for concurrent use.
type Service interface {
	Described
	// Submit queues a request, or returns a *RefusedError and never calls the
	// request's sink. Cancelling ctx cancels the request.
	Submit(ctx context.Context, request *Request) error
	// Model describes what the engine serves.
	Model() ModelInfo
	// Stats returns a snapshot of the engine's counters.
	Stats() Stats
	// ResetPrefixCache makes later requests reuse no KV that exists now.
	// Requests that are running go on.
	ResetPrefixCache()
	// Err is nil while the engine can serve requests.
	Err() error
}

// ModelInfo describes a loaded model.
type ModelInfo struct {
	Name          string // the id or folder, as the user gave it
	Dir           string // the folder with config.json and, if it has them, the tokenizer's files; or a GGUF file
	Vocab         int
	MaxModelLen   int // prompt and output together
	SlidTokens    int // by how many tokens of a pool windows shorten a sequence of that length
	EOS           []Token
	PrefixCaching bool
	MaxQueued     int // requests that may run or wait
	Speculation   Speculation
}

// StepSizes is the number of classes in Stats.StepRows.
const StepSizes = 17

// Stats is a snapshot of an engine.
type Stats struct {
	Running, Waiting          int
	Moves                     uint64 // of a sequence, between the device and the workers
	SavedPages                uint64 // cached ones, that went from the device to a worker
	Times                     Times
	Preemptions               uint64
	PromptTokens              uint64 // of requests that have produced a token
	GeneratedTokens           uint64
	CacheQueries              uint64 // prompt tokens looked up in the prefix cache
	CacheHits                 uint64 // those of them that it held
	Steps                     [Strategies]uint64
	StepRows                  [StepSizes]uint64 // [i] counts the steps of up to 2^i rows that no earlier class has
	Rows                      uint64            // in all steps
	Device, Workers           TierStats
	WorkersUp                 int
	WorkersDown               int
	WorkerLosses, WorkerJoins uint64 // leases that failed, and those taken since the start
	LostTokens                uint64 // whose KV had to be computed again after a loss
	WorkerReadTokens          uint64 // of context that workers read to decode, once for a whole draft
	Drafts                    DraftStats
}

// Times is where the steps' time has gone, in seconds.
type Times struct {
	DeviceBusy, DeviceWaiting float64
	DeviceIdle                float64 // between steps, while there were requests
	// Of those three, in steps in which a worker attended: all of the time, and what was not busy.
	Offloaded, OffloadedIdle float64
	// The calls of a worker that the device waited for, and their round trips less the worker's own time.
	HandOffs       int
	HandOffSeconds float64
	Workers        float64 // attending, summed over them
	Experts        float64 // the part of DeviceWaiting that was for experts on the host
	Transfer       float64 // pages being copied, and what the device has waited for a link
	// PredictionError is the median, over recent steps, of |predicted - actual| / actual. It is 0 without a cost model.
	PredictionError float64
}

// TierStats describes the device, or all workers together.
type TierStats struct {
	// One of these is a page in every cache group, so that it always stands for PageTokens of a pool.
	FreePages, CachedPages, ActivePages int
	AttendedTokens                      uint64 // of context, for each token that was generated
}

// Strategy is what a row with KV on a worker does while that worker attends.
type Strategy uint8

// The strategies, and their number.
const (
	GPUOnly    Strategy = iota // no such row runs
	Serial                     // the device waits for it at every layer
	Symmetric                  // two equal sub-batches alternate between device and workers
	Asymmetric                 // sub-batches are sized so that worker time hides under device time
	Delayed                    // it parks at attention, and rejoins the one dense batch in a later pass
	Stream                     // its KV passes through the device's stream buffer, and is attended there
	Strategies
	// Auto takes, at each step, the strategy that the cost model predicts is best.
	Auto = Strategies
)

func (s Strategy) String() string {
	return [...]string{"gpu-only", "serial", "symmetric", "asymmetric", "delayed", "stream", "auto"}[s]
}
