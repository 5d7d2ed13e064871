package step

import "time"

// Report is what became of a step, and where its time went.
type Report struct {
	Results []Result
	Elapsed time.Duration
	Waited  time.Duration // of that, what the device spent waiting for workers, and for the host that stood between
	Experts time.Duration // of the rest, what it spent waiting for experts on the host
	Idle    time.Duration // before the step, from the end of the last step
	Joins   int           // layers in which delayed rows shared the dense batch
	Drained bool          // delayed rows ran to their end by themselves, before the plan
	Parked  bool          // delayed rows are still under way
	Workers []WorkerReport
}

// WorkerReport is the work that one worker finished during a step. Counts are over all layers.
type WorkerReport struct {
	Attending time.Duration // by the worker's own clock
	Calls     int
	Tokens    float64 // context tokens read for rows that decode
	Pairs     float64 // a prefill row and a token that it sees

	Copying time.Duration // by the worker's own clock, in reading and writing pages
	Pages   int

	// Of the calls that the device had to wait for: their number and their bytes,
	// and how much longer they took than the worker says it worked.
	LinkCalls, LinkBytes     int
	HiddenCalls, HiddenBytes int // the calls that had ended before they were needed
	Link                     time.Duration

	Probing     time.Duration // by the executor's clock
	ProbeCalls  int
	ProbeTokens float64 // in each call
}

// Setup is what the executor and the controller know of a deployment.
type Setup struct {
	Layout              *Layout
	WorkerFormat        KVFormat
	SparseTokens        int // see Layout.Sparse
	MaxRows, MaxSampled int
	StreamPages         int // that the device's stream buffer holds; 0 if there is none
	States              int // recurrent ones on the device; 0 if the model has none
	DelayDepth          int // passes that delayed rows may spend at a layer before the device waits
	MaxContext          int
	HeadShare           float64 // the weights of the output head, over those of all layers
	// FixedPlacement says that the user chose where attention runs, so every row runs there in every step.
	FixedPlacement bool
	// SharedCores says that the device and the workers run on the same cores, so that their times add up.
	SharedCores bool
	// ExpertsShareCores says that experts on the host and the workers do, and share the memory's bandwidth too.
	ExpertsShareCores bool
	HostExpertLayers  int // those whose experts are on the host
	StreamExpertsFrom int // rows in a batch; 0 if no experts can be streamed through the device

	// DeviceOnly says that no KV is ever on a worker, so that only drafts are left to decide.
	DeviceOnly  bool
	Speculation Speculation

	Strategy Strategy
	Policy   Policy // may be nil; only with Auto
	// TPOT is the longest gap between two tokens that auto aims for: NoTPOT, or 0 for a multiple of a gpu-only step.
	TPOT time.Duration
}

// WorkerLayout returns a new copy of the layout that workers have.
func (s *Setup) WorkerLayout() *Layout { return s.Layout.As(s.WorkerFormat).Sparse(s.SparseTokens) }

// StreamsExperts reports whether a batch takes the host's experts through the device, instead of running them on the host.
func (s *Setup) StreamsExperts(rows int) bool {
	return s.StreamExpertsFrom > 0 && rows >= s.StreamExpertsFrom
}

// NoTPOT asks for throughput alone.
const NoTPOT time.Duration = -1
