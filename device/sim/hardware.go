package sim

import (
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// Processor is the sustained speed of a device or a worker.
type Processor struct {
	FLOPs, Bytes float64       // a second
	Start        time.Duration // of one kernel, or of one request
	Measured     *step.Rates   // if set, it replaces the roofline of the fields above
}

// Overheads is what a GPU and its host spend beside the work itself.
type Overheads struct {
	// The host's time.
	Call           time.Duration // to launch a kernel or a copy, or to record an event
	GraphLaunch    time.Duration
	Wake           time.Duration // from an event until the host that waits for it goes on
	Step, Sequence time.Duration // to plan, lay out and commit a step, and for each sequence in it

	// The GPU's time.
	GraphGap, EagerGap time.Duration // before a kernel in a graph, and one that was launched by itself
	Copy               time.Duration // of a step's tables, or of its tokens
	BusRead            time.Duration // the round trip to the host's memory
}

// Published are the overheads of every card. None was measured on the cards that are planned for. The sources:
//
//   - Assumed, from second-hand quotations of NVIDIA's "Getting Started with CUDA Graphs" (V100): a kernel of 2.9 us
//     takes 3.4 us in a graph, 3.8 us in a queue of launches, and 9.6 us if the host waits for each.
//   - github.com/ahrefs/ocannl/issues/488 (RTX 5070 Ti Laptop, WSL2): a launch takes the host 2.7 us, and a graph
//     with its wait 15 us beside its kernels.
//   - The README of NVIDIA's GDRCopy: cudaMemcpy has an overhead of 6 to 7 us, and the host reads 8 bytes of
//     a P100 over PCIe in 1.8 us. The other direction is taken to be the same.
//   - Step and Sequence are measured on Zen 5: under the load auto-queue of the scheduler's BenchmarkStep, cut
//     to 8 sequences and to 256, a step takes 27 us and 297 us. That leaves out decoding the tokens' text.
var Published = Overheads{
	Call: 2700, Wake: 9600 - 2900 - 2700, GraphLaunch: 15000 - 4000, Step: 25_000, Sequence: 1100,
	GraphGap: 3400 - 2900, EagerGap: 3800 - 2900, Copy: 6500, BusRead: 1800,
}

// kernelStart is the least that a kernel takes. Tiny ones take about this long, back to back under NVBench on an RTX 3060 Laptop
// (github.com/R100001/Programming-Massively-Parallel-Processors, Performance-Tests-NvBench/convolution/BenchResults.md).
const kernelStart = 2100 * time.Nanosecond

// Card is a device.
type Card struct {
	Name string
	Processor
	Bus          float64 // bytes a second, to or from the host
	Memory       int64   // bytes
	Instructions float64 // a second, of all a GPU's threads
	*Overheads           // nil if it is the host's CPU, or was measured
}

// issueWidth is the instructions that a multiprocessor can issue in a cycle, counting each thread's.
const issueWidth = 128

// datasheet takes dense 16-bit TFLOP/s, GB/s of memory and of the bus, GB, and the multiprocessors with their clock.
// It assumes that a card sustains 60% of the arithmetic and of the instructions, 80% of the memory's speed and 75% of the bus.
func datasheet(name string, teraflops, memory, bus, size, multiprocessors, gigahertz float64) Card {
	return Card{
		Name: name, Processor: Processor{FLOPs: 0.6e12 * teraflops, Bytes: 0.8e9 * memory, Start: kernelStart},
		Bus: 0.75e9 * bus, Memory: int64(size * 1e9), Instructions: 0.6e9 * issueWidth * multiprocessors * gigahertz, Overheads: &Published,
	}
}

// The cards that can be planned for. The last two are the SXM models.
// The T4, L4 and H100 are assumed to be held below their boost clocks by their power limits.
var (
	T4   = datasheet("T4", 65, 300, 15.8, 16, 40, 1.2)
	A10  = datasheet("A10", 125, 600, 31.5, 24, 72, 1.7)
	A10G = datasheet("A10G", 70, 600, 31.5, 24, 80, 1.7)
	L4   = datasheet("L4", 121, 300, 31.5, 24, 58, 1.5)
	A100 = datasheet("A100", 312, 2039, 31.5, 80, 108, 1.41)
	H100 = datasheet("H100", 989, 3350, 63, 80, 132, 1.75)

	Cards = []Card{T4, A10, A10G, L4, A100, H100}
)

// Host is a worker's part of a machine, and its way to the device's.
type Host struct {
	Processor
	KVBytes int64
	Latency time.Duration // each way
	Link    float64       // bytes a second; 0 for shared memory
}

// Rig is a device with its workers.
type Rig struct {
	Card        Card
	DType       step.DType
	Hosts       []Host
	SharedCores bool // the device is the workers' own cores
	ThroughHost bool // a GPU cannot ring the workers
	Seed        uint64
	Acceptance  float64 // the chance that a token of a draft is accepted, if those before it are
	States      int     // recurrent ones that the device has room for; 0 is as many as are of use

	Experts      Processor // the cores that run those which a GPU does not hold
	ExpertsApart bool      // the workers are on other hosts
}
