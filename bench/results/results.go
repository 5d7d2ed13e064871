package results

import "github.com/nearkv/nearkv/bench/load"

// FormatVersion rises when a JSON key goes or changes its meaning, not when one is added.
const FormatVersion = 1

// The values of File.Kind.
const (
	KindSweep = "sweep"
	KindPlan  = "plan"
)

// The values of File.Source.
const (
	Measured  = "measured"
	Predicted = "predicted"
)

// File is what a sweep has measured, or a plan predicts: one model on one kind of hardware.
type File struct {
	FormatVersion int      `json:"format_version"`
	Kind          string   `json:"kind"`
	Source        string   `json:"source"`
	Date          string   `json:"date"` // RFC 3339
	Commit        string   `json:"commit"`
	Modified      bool     `json:"modified,omitempty"` // the source differed from the commit
	Command       []string `json:"command"`
	Model         string   `json:"model"`
	DType         string   `json:"dtype"`
	Quantization  string   `json:"quantization,omitempty"` // each encoding's share of the weights
	Hardware      Hardware `json:"hardware"`
	Points        []Point  `json:"points"`
	Notes         []string `json:"notes"`
	// AssumedAcceptance is the chance that a plan gave each token of a draft. It is nil if no speculation was predicted.
	AssumedAcceptance *float64 `json:"assumed_acceptance_rate,omitempty"`
	// Fixed is everything else that decides a sweep's figures, by name. It resumes only with the same.
	Fixed map[string]string `json:"fixed,omitempty"`
}

// Hardware is what a file's points ran on, or are predicted for.
type Hardware struct {
	Device     string `json:"device"`            // such as "NVIDIA A10G", "simulated A10G" or "cpu (...)"
	GPU        bool   `json:"gpu"`               // false for the CPU device, and for the stand-in driver
	Backend    string `json:"backend,omitempty"` // a card's name in full, with what multiplies on it
	DeviceCPUs string `json:"device_cpus,omitempty"`
	HostCPU    string `json:"host_cpu,omitempty"`
	HostCores  int    `json:"host_cores,omitempty"`
}

// Setting is what is varied from point to point.
type Setting struct {
	Strategy       string `json:"strategy"`
	OffloadRatio   string `json:"offload_ratio"` // "auto" or a number
	Load           string `json:"load"`          // such as "32 x 512 in, 128 out, concurrency 8"; equal for equal loads
	Workers        int    `json:"workers"`
	DelayDepth     int    `json:"delay_depth"`
	Interference   int    `json:"interference_threads"`
	DeviceKVTokens int    `json:"device_kv_tokens"` // the pool, with the stream buffer; 0 for the server's default
}

// Point is one run.
type Point struct {
	Setting
	Repeat         int    `json:"repeat"`
	Error          string `json:"error,omitempty"` // why it has no figures
	WorkerKVTokens int    `json:"worker_kv_tokens"`
	SparseTokens   int    `json:"sparse_attention_tokens,omitempty"` // 0 if attention was exact
	// DeviceCapacityTokens is the device's pool as the server reported it, without the stream buffer.
	DeviceCapacityTokens int      `json:"device_capacity_tokens,omitempty"`
	Warnings             []string `json:"warnings,omitempty"`

	Seconds          float64  `json:"duration"`
	Completed        int      `json:"completed"`
	Failed           int      `json:"failed"`
	InputTokens      int      `json:"total_input_tokens"`
	OutputTokens     int      `json:"total_output_tokens"`
	CachedTokens     int      `json:"total_cached_tokens"`
	OutputThroughput float64  `json:"output_throughput"` // tokens a second
	TTFT             *Latency `json:"ttft_ms"`
	TPOT             *Latency `json:"tpot_ms"`
	ITL              *Latency `json:"itl_ms"`
	E2EL             *Latency `json:"e2el_ms"`

	// SpeculativeConfig is the server's flag, or "" if that is not known. Drafts is nil if none was verified.
	SpeculativeConfig string `json:"speculative_config,omitempty"`
	*load.Drafts

	RatioReached *float64       `json:"offload_ratio_reached"`
	Time         *load.StepTime `json:"step_seconds"`
	PowerWatts   *float64       `json:"mean_power_watts"` // the GPU's
	// NeighbourSpeed is the interfering job's speed during the run, over its speed alone.
	NeighbourSpeed *float64 `json:"neighbour_speed"`
}

// Latency is a distribution, in milliseconds.
type Latency struct {
	Mean float64 `json:"mean"`
	P50  float64 `json:"p50"`
	P95  float64 `json:"p95"`
	P99  float64 `json:"p99"`
}
