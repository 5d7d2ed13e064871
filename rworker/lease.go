package rworker

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/kvstore"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/wire"
)

const cacheLineBytes = 64

// lease is everything that a worker holds for a scheduler. Requests from either
// transport pass through its Handle, and so through the same checks.
type lease struct {
	epoch  uint64
	set    *kernels.Set
	layout *step.Layout
	limits limits
	arena  *kvstore.Arena
	team   *host.Team[job]
	tables [step.Tables]table
	pages  []step.PageID // of the current read or write

	// abandoned makes the team skip its tasks, so that a long request does not outlast its scheduler.
	abandoned atomic.Bool

	_                  [cacheLineBytes]byte // the team reads the fields above, and every request writes those below
	attending, copying time.Duration
	counters           *counters
}

// errAbandoned stands in for a result that may be incomplete.
var errAbandoned = errors.New("the lease ended during a request")

// job is a phase of attention or, without a runner, the copying of the lease's current pages.
type job struct {
	runner *attend.Runner
	call   attend.Call

	data  []uint16 // the pages as they travel
	write bool
}

func newLease(set *kernels.Set, layout *step.Layout, arena *kvstore.Arena, maxRows, threads int) *lease {
	l := &lease{epoch: rand.Uint64(), set: set, layout: layout, limits: limitsOf(layout, maxRows), arena: arena, counters: new(counters)}
	for i := range l.tables {
		l.tables[i].runner = attend.NewRunner(set, layout, arena, threads)
		l.tables[i].runner.LimitSharing(l.limits.sharing())
		l.tables[i].runner.EnableWeights(l.limits.weighedSums(arena.Pages()))
		l.tables[i].runner.LimitChoosing(l.limits.choosingPages(arena.Pages()))
	}
	return l
}

// withLease runs use on thread 0 of a new lease's team, and then frees the lease.
func withLease(set *kernels.Set, place *placement, layout *step.Layout, pages, maxRows int, use func(*lease) error) error {
	arena, err := place.newArena(layout, pages)
	if err != nil {
		return err
	}
	l := newLease(set, layout, arena, maxRows, len(place.cpus))
	err = host.LeadTeam(place.cpus, true, l.run, func(team *host.Team[job]) error {
		l.team = team
		return use(l)
	})
	if closeErr := arena.Close(); closeErr != nil {
		return errors.Join(err, closeErr)
	}
	return err
}

func (l *lease) run(j *job, task, thread int) {
	switch {
	case l.abandoned.Load():
	case j.runner != nil:
		j.runner.Run(&j.call, task, thread)
	default:
		l.copyPage(j, task, thread)
	}
}

// Handle checks a request and runs it.
func (l *lease) Handle(request *workerv1.LeaseRequest, t wire.Tensors) (err error) {
	if request.Epoch != l.epoch {
		return fmt.Errorf("a request of epoch %x reached the lease of epoch %x", request.Epoch, l.epoch)
	}
	start := time.Now()
	spent := func(inLease *time.Duration, inAll *atomic.Int64) {
		elapsed := time.Since(start)
		*inLease += elapsed
		inAll.Add(int64(elapsed))
	}
	switch r := request.Request.(type) {
	case *workerv1.LeaseRequest_Step:
		err = l.step(r.Step)
	case *workerv1.LeaseRequest_Attend:
		err = l.attend(r.Attend, t)
		spent(&l.attending, &l.counters.attending)
	case *workerv1.LeaseRequest_ReadPages:
		err = l.readPages(r.ReadPages, t)
		spent(&l.copying, &l.counters.copying)
	case *workerv1.LeaseRequest_WritePages:
		err = l.writePages(r.WritePages, t.Input())
		spent(&l.copying, &l.counters.copying)
	case *workerv1.LeaseRequest_ReadWeights:
		err = l.readWeights(r.ReadWeights, t)
	default:
		err = errors.New("an open lease takes only Step, Attend, ReadPages, WritePages and ReadWeights")
	}
	if l.abandoned.Load() {
		return errAbandoned
	}
	if err == nil {
		l.counters.requests[requestKind(request)-wire.KindStep].Add(1)
	}
	return err
}

// Busy returns the lease's time in attention, and in copying pages.
func (l *lease) Busy() (attend, pages time.Duration) { return l.attending, l.copying }

func (l *lease) table(index uint32) (*table, error) {
	if index >= step.Tables {
		return nil, fmt.Errorf("table %d of a worker with %d page tables", index, step.Tables)
	}
	return &l.tables[index], nil
}

func (l *lease) step(message *workerv1.Step) error {
	t, err := l.table(message.Table)
	if err != nil {
		return err
	}
	if err := t.decode(message, l.limits.Rows, len(l.layout.Groups), l.arena.Pages()); err != nil {
		return err
	}
	t.runner.Plan(t.queries)
	return nil
}

func (l *lease) checkLayer(layer uint32) error {
	if int(layer) >= l.layout.Layers() {
		return fmt.Errorf("layer %d of a model with %d layers", layer, l.layout.Layers())
	}
	return nil
}

func (l *lease) attend(message *workerv1.Attend, tensors wire.Tensors) error {
	t, err := l.table(message.Table)
	if err != nil {
		return err
	}
	if err := l.checkLayer(message.Layer); err != nil {
		return err
	}
	qkv, shape := tensors.Input(), l.layout.Shape(int(message.Layer))
	if size := 4 * t.rows * shape.QKVCols(); len(qkv) != size {
		return fmt.Errorf("%d bytes of QKV, but the table's rows take %d", len(qkv), size)
	}
	partials, err := tensors.Output(4 * t.rows * shape.PartialCols())
	if err != nil {
		return err
	}
	if len(t.spans) == 0 {
		attendNothing(shape, host.View[float32](partials))
		return nil
	}
	j := job{runner: t.runner, call: attend.Call{
		Layer: int(message.Layer),
		QKV:   step.Packed(host.View[float32](qkv), shape.QKVCols()),
		Out:   step.Packed(host.View[float32](partials), shape.PartialCols()),
	}}
	l.team.Linger(wire.SpinFor(message.Spin))
	for j.call.Phase = range attend.Phases {
		l.team.Submit(j, t.runner.Tasks(&j.call))
	}
	l.team.Wait(l.team.Flush())
	return nil
}

// attendNothing gives the partials of rows that see no token. It skips the
// kernels' set-up, so that such a request times the transport alone.
func attendNothing(shape *step.Shape, partials []float32) {
	clear(partials)
	for row := range slices.Chunk(partials, shape.PartialCols()) {
		for head := range shape.Heads {
			row[shape.Heads*shape.HeadDim+head] = float32(math.Inf(-1))
		}
	}
}

func (l *lease) readWeights(message *workerv1.ReadWeights, tensors wire.Tensors) error {
	t, err := l.table(message.Table)
	if err != nil {
		return err
	}
	out, err := tensors.Output(4 * t.runner.WeighedPages())
	if err != nil {
		return err
	}
	t.runner.ReadWeights(host.View[float32](out))
	return nil
}

// choosePages sets l.pages, and returns the size of one layer of them.
func (l *lease) choosePages(layer uint32, ids []uint32) (size int, err error) {
	if err := l.checkLayer(layer); err != nil {
		return 0, err
	}
	size = 2 * l.layout.Shape(int(layer)).As(l.layout.Format().OnDevice()).PageElems() * len(ids)
	if size > l.limits.CopyBytes {
		return 0, fmt.Errorf("%d pages take %d bytes, and one request copies at most %d", len(ids), size, l.limits.CopyBytes)
	}
	l.pages, err = decodePages(l.pages[:0], ids, l.arena.Pages())
	return size, err
}

func (l *lease) readPages(message *workerv1.ReadPages, t wire.Tensors) error {
	size, err := l.choosePages(message.Layer, message.Pages)
	if err != nil {
		return err
	}
	data, err := t.Output(size)
	if err != nil {
		return err
	}
	l.copyPages(message.Layer, data, false)
	return nil
}

func (l *lease) writePages(message *workerv1.WritePages, data []byte) error {
	size, err := l.choosePages(message.Layer, message.Pages)
	if err != nil {
		return err
	}
	if len(data) != size {
		return fmt.Errorf("%d bytes of data, but %d pages take %d", len(data), len(l.pages), size)
	}
	l.copyPages(message.Layer, data, true)
	return nil
}

// copyPages moves one layer of l.pages into the arena, or out of it. Converting
// or summarising takes more arithmetic than one thread can hide, so the team shares that.
func (l *lease) copyPages(layer uint32, data []byte, write bool) {
	j := job{call: attend.Call{Layer: int(layer)}, data: host.View[uint16](data), write: write}
	computes := l.layout.Format() == step.KVInt8 || write && l.layout.Shape(int(layer)).SparseTokens > 0
	if computes && len(l.pages) > 1 {
		l.team.Submit(j, len(l.pages))
		l.team.Wait(l.team.Flush())
		return
	}
	for i := range l.pages {
		l.copyPage(&j, i, 0)
	}
}

func (l *lease) copyPage(j *job, i, thread int) {
	size := len(j.data) / len(l.pages)
	page, data := l.arena.Page(j.call.Layer, l.pages[i]), j.data[i*size:][:size]
	if j.write {
		l.set.WritePage(l.layout.Shape(j.call.Layer), page, data)
		l.tables[0].runner.Summarise(j.call.Layer, l.pages[i], thread)
	} else {
		l.set.ReadPage(l.layout.Shape(j.call.Layer), data, page)
	}
}
