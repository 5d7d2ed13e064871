package calibration

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/pipeline/executor"
)

// Profile is a deployment's measured speed with one model.
type Profile struct {
	Sizes          string  `json:"model_sizes"`
	Heads          int     `json:"heads"`
	KVHeads        int     `json:"kv_heads"`
	HeadDim        int     `json:"head_dim"`
	DType          string  `json:"dtype"`
	Quantization   string  `json:"quantization,omitempty"`
	KVCacheDType   string  `json:"kv_cache_dtype"`
	DeviceName     string  `json:"device_name"`
	SharedCores    bool    `json:"shared_cores"`
	NCPUMoE        int     `json:"n_cpu_moe,omitempty"` // the device's times include those experts
	MaxRows        int     `json:"max_num_batched_tokens"`
	DeviceKVTokens int     `json:"device_kv_tokens"` // with the stream buffer
	WorkerKVBytes  []int64 `json:"worker_kv_bytes"`

	Device  step.Rates   `json:"device"`
	Workers []step.Rates `json:"workers"`
}

// Profile returns the median of some fresh calibrations.
func (d *Deployment) Profile(m Measurer, rounds int) (_ *Profile, err error) {
	tables := make([]step.Costs, rounds)
	for i := range tables {
		tables[i], err = m.Calibrate(step.PageID(d.DevicePages))
		if err != nil {
			return nil, err
		}
	}
	c, setup := d.Model, d.Setup
	p := &Profile{
		Sizes: c.Sizes(), Heads: c.Heads, KVHeads: c.KVHeads, HeadDim: c.HeadDim, DType: d.DType.String(), KVCacheDType: setup.WorkerFormat.String(),
		Quantization: d.Quantisation, DeviceName: d.Device, SharedCores: setup.SharedCores, MaxRows: setup.MaxRows, NCPUMoE: d.Split.Layers,
		DeviceKVTokens: setup.Layout.PoolTokens(d.DevicePages + (setup.StreamPages+setup.Layout.Planes-1)/setup.Layout.Planes),
	}
	for _, worker := range d.Workers {
		p.WorkerKVBytes = append(p.WorkerKVBytes, int64(worker.Pages())*setup.WorkerLayout().PageBytes())
	}
	costs := median(tables)
	p.Device, p.Workers = executor.Rates(costs)
	if setup.States > 0 {
		p.Device.State = costs.Device[step.DeviceSample]
	}
	return p, nil
}

// median overwrites the first table with the median of each cost.
func median(tables []step.Costs) step.Costs {
	lists := make([][][]float64, len(tables))
	for i, t := range tables {
		lists[i] = slices.Concat([][]float64{t.Device}, t.Workers, t.Links)
	}
	samples := make([]float64, len(tables))
	for list, costs := range lists[0] {
		for unit := range costs {
			for i := range lists {
				samples[i] = lists[i][list][unit]
			}
			slices.Sort(samples)
			costs[unit] = samples[len(samples)/2]
		}
	}
	return tables[0]
}
