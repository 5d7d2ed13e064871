package load

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

// Server is what a nearkv server said of itself during a run. Its figures
// include the work of any other client.
type Server struct {
	Device         string   `json:"device"`
	DType          string   `json:"dtype"`
	Quantization   string   `json:"quantization,omitempty"`
	KVCacheDType   string   `json:"kv_cache_dtype,omitempty"`
	SparseTokens   int      `json:"sparse_attention_tokens,omitempty"`
	KVTokens       *float64 `json:"device_kv_tokens"` // as the run began
	WorkerKVTokens *float64 `json:"worker_kv_tokens"`
	// The share of decode attention's context tokens that workers read; nil without decode steps.
	OffloadRatio *float64 `json:"offload_ratio"`
	// The context tokens that workers read in decode, and how many generated tokens each read served. Without drafts that is 1.
	WorkerReadTokens float64 `json:"worker_kv_tokens_read,omitempty"`
	TokensPerRead    float64 `json:"tokens_per_worker_read,omitempty"`

	GPU *GPU `json:"gpu"` // nil on the CPU device or without NVML

	Time *StepTime `json:"step_seconds,omitempty"` // nil if no step ran, or the server restarted
}

// StepTime is where a run's steps spent their seconds. The device's three add up to all of it; the others overlap them.
type StepTime struct {
	DeviceBusy    float64 `json:"device_busy"`
	DeviceWaiting float64 `json:"device_waiting"`
	Experts       float64 `json:"host_experts,omitempty"` // a part of that; only a plan has it
	DeviceIdle    float64 `json:"device_idle"`            // between steps, while there were requests
	Workers       float64 `json:"workers"`                // summed over them
	Transfer      float64 `json:"transfer"`
}

// GPU sums up a card's readings: each is the highest seen, unless it is a mean.
// One that the card never gave is absent.
type GPU struct {
	Name              string   `json:"name,omitempty"`
	DriverVersion     string   `json:"driver_version,omitempty"`
	Samples           int      `json:"samples"`
	MeanUtilization   *float64 `json:"mean_utilization,omitempty"` // 0 to 1
	MeanPowerWatts    *float64 `json:"mean_power_watts,omitempty"`
	PowerLimitWatts   *float64 `json:"power_limit_watts,omitempty"`
	PeakMemoryBytes   *float64 `json:"peak_memory_used_bytes,omitempty"`
	MemoryTotalBytes  *float64 `json:"memory_total_bytes,omitempty"`
	PCIeGeneration    *float64 `json:"pcie_generation,omitempty"`
	PCIeMaxGeneration *float64 `json:"pcie_max_generation,omitempty"`
	PCIeWidth         *float64 `json:"pcie_width,omitempty"`
	PCIeMaxWidth      *float64 `json:"pcie_max_width,omitempty"`
	NUMANodes         []int    `json:"numa_nodes,omitempty"`
}

// lines describes the server for a person.
func (s *Server) lines() (lines []string) {
	add := func(title string, parts ...string) {
		var known []string
		for _, part := range parts {
			if part != "" {
				known = append(known, part)
			}
		}
		lines = append(lines, fmt.Sprintf("%-30s%s", title, cmp.Or(oneLine(strings.Join(known, ", ")), "unknown")))
	}
	show := func(format string, x *float64, unit float64) string {
		if x == nil {
			return ""
		}
		return fmt.Sprintf(format, *x/unit)
	}
	add("Device", s.Device, s.DType, s.Quantization, step.DescribeSparse(s.SparseTokens))
	add("KV pools (tokens)", show("%.0f on the device", s.KVTokens, 1), show("%.0f on workers", s.WorkerKVTokens, 1), s.KVCacheDType)
	add("Offload ratio reached", show("%.3f", s.OffloadRatio, 1))
	if s.TokensPerRead > 0 {
		add("Tokens for each worker read", fmt.Sprintf("%.2f", s.TokensPerRead))
	}
	if t := s.Time; t != nil {
		add("Time in steps (s)", fmt.Sprintf("device busy %.2f, waiting %.2f, idle %.2f; workers %.2f, transfer %.2f", t.DeviceBusy, t.DeviceWaiting, t.DeviceIdle, t.Workers, t.Transfer))
	}
	if g := s.GPU; g != nil {
		add("GPU driver", g.DriverVersion)
		add("GPU utilisation", show("mean %.0f%%", g.MeanUtilization, 0.01))
		add("GPU power", show("mean %.0f W", g.MeanPowerWatts, 1), show("limit %.0f W", g.PowerLimitWatts, 1))
		add("GPU memory", show("peak %.1f GiB", g.PeakMemoryBytes, 1<<30), show("total %.1f GiB", g.MemoryTotalBytes, 1<<30))
		add("GPU PCIe link", show("gen %.0f", g.PCIeGeneration, 1)+show(" x%.0f", g.PCIeWidth, 1),
			show("at most gen %.0f", g.PCIeMaxGeneration, 1)+show(" x%.0f", g.PCIeMaxWidth, 1))
		add("GPU NUMA nodes", strings.Fields(strings.Trim(fmt.Sprint(g.NUMANodes), "[]"))...)
	}
	return lines
}
