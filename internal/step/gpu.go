package step

// Described is an engine that can say what it runs on.
type Described interface {
	// Device takes fresh readings, which can block for milliseconds.
	Device() DeviceInfo
}

// DeviceInfo is what a result needs beside it to be compared with another.
type DeviceInfo struct {
	Name, DType, KVCacheDType string
	Quantization              string    // each encoding's share of the weights; "" if there is none
	SparseTokens              int       // that a row reads on workers; 0 if attention is exact
	KVTokens, WorkerKVTokens  int       // the pools' sizes; a lost worker's does not count
	Sequences                 int       // that can run at once; fewer than were asked for if their recurrent states do not fit
	HandOff                   string    // whether the device rings workers itself, or else why not
	GPU                       *GPUStats // nil on the CPU device or without NVML
}

// GPUStats is one reading of a whole card or MIG slice, other processes' use included.
// What the card or its container does not report is nil or empty, never zero.
type GPUStats struct {
	Name          string `json:"name,omitempty"`
	DriverVersion string `json:"driver_version,omitempty"`
	MIG           bool   `json:"mig,omitempty"` // it is a slice, which has no power or utilisation of its own

	MemoryUsedBytes  *int64   `json:"memory_used_bytes,omitempty"`
	MemoryTotalBytes *int64   `json:"memory_total_bytes,omitempty"`
	Utilization      *float64 `json:"utilization,omitempty"` // the share of time in which a kernel ran: 0 to 1
	PowerWatts       *float64 `json:"power_watts,omitempty"`
	PowerLimitWatts  *float64 `json:"power_limit_watts,omitempty"`

	// An idle card slows its link. The most is what card and slot allow together.
	PCIeGeneration    *int `json:"pcie_generation,omitempty"`
	PCIeMaxGeneration *int `json:"pcie_max_generation,omitempty"`
	PCIeWidth         *int `json:"pcie_width,omitempty"` // in lanes
	PCIeMaxWidth      *int `json:"pcie_max_width,omitempty"`

	NUMANodes []int `json:"numa_nodes,omitempty"` // those nearest the card, ascending
}
