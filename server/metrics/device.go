package metrics

import (
	"strconv"
	"strings"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/nearkv/nearkv/internal/step"
)

var (
	deviceInfo = describe("nearkv_device_info", "The device that runs the dense layers, their type, the encodings of any quantised weights, and the format of KV; always 1.", "name", "dtype", "quantization", "kv_cache_dtype")
	capacity   = describe("nearkv_kv_capacity_tokens", "Tokens that the KV pools can hold, without a lost worker's.", "place")
	sparse     = describe("nearkv_sparse_attention_tokens", "The most tokens that a generated token reads on workers, or 0 if attention is exact.")

	gpuInfo       = describe("nearkv_gpu_info", "The card and its driver; always 1.", "name", "driver_version")
	memoryUsed    = describe("nearkv_gpu_memory_used_bytes", "The card's memory in use, by any process. An empty KV pool counts.")
	memoryTotal   = describe("nearkv_gpu_memory_total_bytes", "The card's memory.")
	utilization   = describe("nearkv_gpu_utilization_ratio", "Share of recent time in which a kernel ran; 1 is all.")
	power         = describe("nearkv_gpu_power_watts", "The card's power draw.")
	powerLimit    = describe("nearkv_gpu_power_limit_watts", "The power limit in force.")
	generation    = describe("nearkv_gpu_pcie_generation", "The PCIe link's generation now. An idle card lowers it.")
	maxGeneration = describe("nearkv_gpu_pcie_max_generation", "The highest PCIe generation that card and slot allow.")
	width         = describe("nearkv_gpu_pcie_width_lanes", "The PCIe link's width now.")
	maxWidth      = describe("nearkv_gpu_pcie_max_width_lanes", "The widest PCIe link that card and slot allow.")
	numaNode      = describe("nearkv_gpu_numa_node_info", "A NUMA node nearest the card; always 1.", "node")
)

// deviceCollector takes a device's readings at each scrape.
type deviceCollector struct{ engine step.Described }

// Describe implements prometheus.Collector. It promises nothing, since readings come and go.
func (deviceCollector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (c deviceCollector) Collect(out chan<- prometheus.Metric) {
	device := c.engine.Device()
	info(out, deviceInfo, device.Name, device.DType, device.Quantization, device.KVCacheDType)
	gauge(out, capacity, device.KVTokens, "device")
	gauge(out, capacity, device.WorkerKVTokens, "worker")
	gauge(out, sparse, device.SparseTokens)
	gpu := device.GPU
	if gpu == nil {
		return
	}
	info(out, gpuInfo, gpu.Name, gpu.DriverVersion)
	reading(out, memoryUsed, gpu.MemoryUsedBytes)
	reading(out, memoryTotal, gpu.MemoryTotalBytes)
	reading(out, utilization, gpu.Utilization)
	reading(out, power, gpu.PowerWatts)
	reading(out, powerLimit, gpu.PowerLimitWatts)
	reading(out, generation, gpu.PCIeGeneration)
	reading(out, maxGeneration, gpu.PCIeMaxGeneration)
	reading(out, width, gpu.PCIeWidth)
	reading(out, maxWidth, gpu.PCIeMaxWidth)
	for _, node := range gpu.NUMANodes {
		info(out, numaNode, strconv.Itoa(node))
	}
}

func reading[T int | int64 | float64](out chan<- prometheus.Metric, desc *prometheus.Desc, value *T, labels ...string) {
	if value != nil {
		gauge(out, desc, *value, labels...)
	}
}

// info takes labels that come from firmware, which need not be the UTF-8 that Prometheus requires.
func info(out chan<- prometheus.Metric, desc *prometheus.Desc, labels ...string) {
	for i, label := range labels {
		labels[i] = strings.ToValidUTF8(label, "\uFFFD")
	}
	gauge(out, desc, 1, labels...)
}
