package sim

import (
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

// Socket is a worker on one socket of a server, over shared memory.
var Socket = Processor{FLOPs: 1.5e12, Bytes: 120e9, Start: 5 * time.Microsecond}

// Worker is a simulated lease.
type Worker struct {
	Processor                // may change between steps
	Latency    time.Duration // of a request's way there, and of the answer's way back; it may change too
	Link       float64       // bytes a second that a network carries; 0 for shared memory
	TakesTurns bool          // it has the device's cores, so it runs only while the device waits
	clock      *Clock
	layout     *step.Layout
	pages      int
	area       []byte

	tables   [step.Tables][]reads             // [cache group]
	requests [2 * step.MaxOutstanding]request // [ticket % len]
	holds    bool
	last     step.Ticket
	started  step.Ticket // the last that is not held
	seen     step.Ticket // the last that the scheduler or its device knows to be done
}

// request is when a request ends, and the worker's totals by then. Until it starts, it has only its own times.
type request struct{ end, attending, copying, crossing time.Duration }

func (r *request) busy() time.Duration { return r.attending + r.copying }

// areasInOne is how many workers' areas overlap, so that many workers take little memory. Each starts with signals of
// its own, which lie in the others' staging for fetched pages. Only a real worker would write there.
const areasInOne = 16

// NewWorker returns a worker of so many pages.
func NewWorker(p Processor, clock *Clock, layout *step.Layout, pages, areaBytes int) *Worker {
	if len(clock.area) < areaBytes {
		clock.area = make([]byte, areaBytes+(areasInOne-1)*step.SignalBytes)
	}
	w := &Worker{Processor: p, Latency: 2 * time.Microsecond, clock: clock, layout: layout, pages: pages, area: clock.area[:areaBytes]}
	clock.area = clock.area[step.SignalBytes:]
	clock.workers[step.SignalsIn(w.area)] = w
	return w
}

func (w *Worker) at(ticket step.Ticket) *request {
	return &w.requests[ticket%step.Ticket(len(w.requests))]
}

func (w *Worker) queue(attending, copying time.Duration, bytes int) step.Ticket {
	w.last++
	r := w.at(w.last)
	*r = request{attending: w.clock.contended(attending), copying: w.clock.contended(copying)}
	if w.Link > 0 {
		r.crossing = time.Duration(float64(bytes) / w.Link * 1e9)
	}
	if !w.holds {
		w.start(w.last, w.clock.now)
	}
	return w.last
}

// start sends the requests up to a ticket on their way.
func (w *Worker) start(ticket step.Ticket, at time.Duration) {
	for ; w.started < ticket; w.started++ {
		before, r := w.at(w.started), w.at(w.started+1)
		r.end = max(before.end, at+w.Latency) + r.crossing + r.busy()
		r.attending += before.attending
		r.copying += before.copying
		w.clock.workersBusy = max(w.clock.workersBusy, r.end)
	}
}

// answer returns when a request's answer is back, given the time from which the device idles for it.
func (w *Worker) answer(ticket step.Ticket, idleFrom time.Duration) time.Duration {
	if ticket > w.started {
		panic("sim: a request is waited for, but was never rung for")
	}
	if ticket > w.seen {
		w.hasten(ticket, idleFrom)
		w.seen = ticket
	}
	return w.at(ticket).end + w.Latency
}

// hasten takes contention out of what is left of a request's attention when the device starts to idle.
func (w *Worker) hasten(ticket step.Ticket, idleFrom time.Duration) {
	r := w.at(ticket)
	saved := w.clock.lostIn(min(r.end-idleFrom, r.attending-w.at(ticket-1).attending))
	if saved <= 0 {
		return
	}
	w.clock.workersBusy -= saved
	for t := ticket; t <= w.started; t++ {
		w.at(t).end -= saved
		w.at(t).attending -= saved
	}
}

func (w *Worker) Begin(table int, queries []step.Query) {
	w.tables[table] = count(w.tables[table], w.layout, queries)
}

func (w *Worker) Attend(table, layer int, qkv, partials []float32) step.Ticket {
	bytes := 4 * (len(qkv) + len(partials))
	return w.queue(w.clock.attends(&w.Processor, w.layout.Shape(layer), w.tables[table][w.layout.GroupOf(layer)], float64(bytes)), 0, bytes)
}

func (w *Worker) ReadPages(_ int, pages []step.PageID, dst []uint16) step.Ticket {
	if w.Measured != nil {
		return w.queue(0, w.clock.about(w.Measured.Page*float64(len(pages))), 2*len(dst))
	}
	return w.queue(0, w.clock.takes(&w.Processor, 0, 2*2*float64(len(dst))), 2*len(dst))
}

func (w *Worker) WritePages(layer int, pages []step.PageID, src []uint16) step.Ticket {
	return w.ReadPages(layer, pages, src)
}

// ReadWeights gives zeros. It takes no time, so it is done when the request before it is.
func (w *Worker) ReadWeights(_ int, dst []float32) step.Ticket {
	clear(dst)
	return w.last
}

func (w *Worker) Done(ticket step.Ticket) bool {
	if w.TakesTurns {
		return ticket <= w.seen
	}
	return ticket <= w.started && w.at(ticket).end+w.Latency <= w.clock.now
}

func (w *Worker) Wait(ticket step.Ticket) error {
	seen := w.seen
	answered := w.answer(ticket, max(w.clock.now, w.clock.queued))
	if w.TakesTurns {
		w.clock.now += w.at(w.seen).busy() - w.at(seen).busy()
	}
	w.clock.Skip(answered)
	return nil
}

func (w *Worker) Busy() (attending, copying time.Duration) {
	return w.at(w.seen).attending, w.at(w.seen).copying
}

func (w *Worker) Hold(hold bool)   { w.holds = hold }
func (w *Worker) SuspendSpin(bool) {}
func (w *Worker) Area() []byte     { return w.area }
func (w *Worker) Pages() int       { return w.pages }
func (w *Worker) Err() error       { return nil }
