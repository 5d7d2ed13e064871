package executor

import (
	"errors"
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
)

// worker is the executor's view of a lease. Requests run in order, and their tensors
// are the worker's until their tickets are done. Once one has failed, all later ones do.
type worker interface {
	Area() []byte // where tensors cross at the least cost
	Begin(table int, queries []step.Query)
	Attend(table, layer int, qkv, partials []float32) step.Ticket
	ReadPages(layer int, pages []step.PageID, dst []uint16) step.Ticket
	WritePages(layer int, pages []step.PageID, src []uint16) step.Ticket
	ReadWeights(table int, dst []float32) step.Ticket
	Done(step.Ticket) bool
	Wait(step.Ticket) error
	Busy() (attending, copying time.Duration)
	Hold(bool) // later requests with tensors wait for the device to ring
	SuspendSpin(bool)
	Pages() int
	Err() error
}

// remote is a worker, its staging memory and its accounts.
type remote struct {
	worker
	executor   *Executor
	index      int
	notAdopted error // why the device cannot use the worker's own area
	signals    *step.Signals
	staging    []float32    // used in its stead; the place keeps it for its next worker
	in, out    [2][]uint16  // pages on their way from it and to it, double-buffered
	probed     [1]step.Span // what the last probe read
	// probeShare is how much of probeBytes it reads in probeTime.
	probeShare float64

	attending, copying time.Duration // as far as they have been accounted for
	settled            step.Ticket   // the last request that has been accounted for
	freeAt             time.Duration // when it finished what it was last waited for, as far as is known
	toHost             time.Duration // that was added to the device's clock for freeAt
}

// AreaBytes returns the staging memory that the executor needs for each worker.
func (e *Executor) AreaBytes() int {
	widest := e.setup.Layout.Max
	return step.SignalBytes + 4*(e.setup.MaxRows+e.setup.MaxSampled)*(widest((*step.Shape).QKVCols)+widest((*step.Shape).PartialCols)) + 4*2*e.RoundPages()*widest((*step.Shape).PageElems)
}

// vacant stands in a place whose worker has been removed. No plan has pages there.
type vacant struct{ worker }

var errVacant = errors.New("the place has no worker")

func (vacant) Err() error       { return errVacant }
func (vacant) Hold(bool)        {}
func (vacant) SuspendSpin(bool) {}

// AddWorker gives w the first vacant place, or a new one. No step may be running, and no rows parked. It returns, as
// a warning only, why the device cannot use the worker's own area, which costs a copy of every tensor.
func (e *Executor) AddWorker(w worker) (place step.Place, warning, err error) {
	r := &remote{worker: w, index: len(e.remotes)}
	if i := slices.IndexFunc(e.remotes, func(r *remote) bool { return errors.Is(r.Err(), errVacant) }); i >= 0 {
		r.index = i
		r.staging = e.remotes[i].staging
	}
	area := host.View[float32](w.Area())
	warning = e.device.Adopt(w.Area())
	if warning != nil {
		if r.staging == nil {
			r.staging, err = e.device.NewStaging(len(area))
			if err != nil {
				return 0, nil, err
			}
		}
		area = r.staging
	}
	r.notAdopted = warning
	place = step.Place(r.index + 1)
	e.attach(r, area)
	if e.timeline != nil {
		e.timeline.Track(int(place), place.String())
	}
	return place, warning, nil
}

// attach divides an area among a worker's uses for it.
func (e *Executor) attach(r *remote, area []float32) {
	if r.index == len(e.remotes) {
		e.remotes = append(e.remotes, nil)
		e.latest.report.Workers = append(e.latest.report.Workers, step.WorkerReport{})
		for i := range e.subBatches {
			e.subBatches[i].exchanges = append(e.subBatches[i].exchanges, nil)
		}
	}
	take := func(elems int) (part []float32) {
		part = area[:elems:elems]
		area = area[elems:]
		return part
	}
	widest := e.setup.Layout.Max
	e.remotes[r.index] = r
	r.executor = e
	r.probeShare = 1
	r.attending, r.copying = r.Busy()
	r.signals = step.SignalsIn(host.View[byte](take(step.SignalBytes / 4)))
	for i := range r.in {
		r.in[i] = host.View[uint16](take(e.RoundPages() * widest((*step.Shape).PageElems) / 2))
		r.out[i] = host.View[uint16](take(e.RoundPages() * widest((*step.Shape).PageElems) / 2))
	}
	for i, rows := range [step.SubBatches]int{e.setup.MaxRows, e.setup.MaxSampled} {
		x := &exchange{remote: r, table: i, qkv: take(rows * widest((*step.Shape).QKVCols)), partials: take(rows * widest((*step.Shape).PartialCols))}
		x.reads = make([]step.Reads, len(e.setup.Layout.Groups))
		x.send, x.receive = x.sendLayer, x.receiveLayer
		e.subBatches[i].exchanges[r.index] = x
	}
}

// RemoveWorker vacates a place, after which its worker's area may be freed. No step may be running, and no rows parked.
func (e *Executor) RemoveWorker(place step.Place) {
	r := e.remotes[place-1]
	if r.notAdopted == nil {
		e.device.Disown(r.Area())
	}
	r.worker, r.notAdopted = vacant{}, nil
}
