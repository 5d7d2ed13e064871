package calibration

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model"
)

// Deployment is the hardware and the model that a calibration is of.
type Deployment struct {
	Device       string    // its name
	Cores        host.CPUs // that it computes on
	DevicePages  int
	DType        step.DType
	Quantisation string // of the weights; "" if there is none
	Model        *model.Config
	Split        model.Split
	ExpertCores  host.CPUs
	Setup        *step.Setup
	Workers      []Worker // in the order of their places
}

// Worker is a lease, as far as its speed depends on it.
type Worker interface {
	fmt.Stringer
	Pages() int
	Shared() bool // it uses the shared-memory transport
	ISA() string
	CPUs() host.CPUs
}

// A calibration makes no use of a longer context or a larger pool than these.
const ampleContext, ampleBytes = 1024, 256 << 20

// sizeClass rounds down to a power of two, since a pool that is sized by free memory differs in every run.
func sizeClass(size, ample int64) int64 { return 1 << bits.Len64(uint64(min(size, ample))) >> 1 }

// key names a saved calibration, so a change of its wording makes every user measure again.
func (d *Deployment) key() string {
	key := fmt.Sprintf("%s on %s, CPUs %v; %v, %s; %d+%d rows",
		d.Device, host.CPUName(), d.Cores, d.DType, d.Model.Sizes(), d.Setup.MaxRows, d.Setup.MaxSampled)
	// A tiny pool or context gives attention's costs mostly noise, which must not outlive it.
	poolClass := func(pages int) int64 { return sizeClass(int64(pages)*d.Setup.Layout.PageBytes(), ampleBytes) }
	key += fmt.Sprintf("; context %d, KV bytes %d", sizeClass(int64(d.Setup.MaxContext), ampleContext), poolClass(d.DevicePages))
	for _, worker := range d.Workers {
		key += fmt.Sprint(" ", poolClass(worker.Pages()))
	}
	if d.Quantisation != "" {
		key += "; weights in " + d.Quantisation
	}
	if d.Split.Mixtures > 0 {
		key += fmt.Sprintf("; experts of %d layers on CPUs %v", d.Split.Mixtures, d.ExpertCores)
	}
	if d.Setup.StreamExpertsFrom > 0 {
		key += fmt.Sprintf(", streamed from %d rows", sizeClass(int64(d.Setup.StreamExpertsFrom), int64(2*d.Setup.MaxRows)))
	}
	if d.Setup.WorkerFormat != step.KVFloat16 {
		key += fmt.Sprintf("; %v KV", d.Setup.WorkerFormat)
	}
	if d.Setup.SparseTokens > 0 {
		key += "; " + step.DescribeSparse(d.Setup.SparseTokens)
	}
	for _, worker := range d.Workers {
		if worker.Shared() { // a child's address differs in every run
			key += fmt.Sprintf("; %s worker on CPUs %v", worker.ISA(), worker.CPUs())
		} else { // and so does the reason for gRPC, which names a socket
			name, _, _ := strings.Cut(worker.String(), ", because ")
			key += "; worker " + name
		}
	}
	return key
}
