package kernel

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels"
	"github.com/nearkv/nearkv/kernels/attend"
	"github.com/nearkv/nearkv/kvstore"
)

const (
	formatVersion = 1
	maxRounds     = 1000
	// peakTasks is the number of tasks that each thread gets in a pass of multiply-adds.
	peakTasks = 16
)

var dtypes = []step.DType{step.Float32, step.Float16, step.BFloat16}

// Setting is what the rows of every benchmark here begin with.
type Setting struct {
	FormatVersion int    `json:"format_version"`
	CPU           string `json:"cpu"`
	ISA           string `json:"isa"`
	KVDType       string `json:"kv_dtype"`
	DType         string `json:"dtype"`
	Group         int    `json:"group"`
	HeadDim       int    `json:"head_dim"`
	KVHeads       int    `json:"kv_heads"`
	Threads       int    `json:"threads"`
	Rounds        int    `json:"rounds"`
}

// grid is the combinations that a benchmark measures.
type grid struct {
	Grid
	set   *kernels.Set
	cpus  host.CPUs
	dtype step.DType
}

func newGrid(cfg Grid) (*grid, error) {
	isa, err := host.ChooseISA()
	if err != nil {
		return nil, err
	}
	g := &grid{Grid: cfg, set: kernels.For(isa), cpus: host.AllowedCPUs().Cores()}
	if g.Threads == nil {
		g.Threads = slices.Compact([]int{1, len(g.cpus)})
	}
	if i := slices.IndexFunc(dtypes, func(d step.DType) bool { return d.String() == cfg.DType }); i >= 0 {
		g.dtype = dtypes[i]
	} else {
		err = fmt.Errorf("--dtype is %q: use one of %v", cfg.DType, dtypes)
	}
	return g, errors.Join(err, within("--kv-heads", step.MaxHeads, g.KVHeads), within("--groups", step.MaxHeads/max(1, g.KVHeads), g.Groups...),
		within("--head-dims", step.MaxHeadDim, g.HeadDims...), within("--threads", len(g.cpus), g.Threads...), within("--rounds", maxRounds, g.Rounds))
}

func within(flag string, most int, values ...int) error {
	if len(values) == 0 || slices.Min(values) < 1 || slices.Max(values) > most {
		return fmt.Errorf("%s is %v: use values from 1 to %d", flag, values, most)
	}
	return nil
}

// fits refuses to take over half of the available memory.
func fits(size int64, flags string) error {
	available, err := host.AvailableMemory()
	if err == nil && size > available/2 {
		return fmt.Errorf("this takes %s, over half of the available %s: lower %s", host.FormatBytes(size), host.FormatBytes(available), flags)
	}
	return err
}

// shape returns one layer with a group of one.
func (g *grid) shape(headDim int) *step.Shape {
	return &step.Shape{Heads: g.KVHeads, KVHeads: g.KVHeads, HeadDim: headDim, BFloat16: g.dtype == step.BFloat16}
}

// each calls measure with a rig for every group and number of threads.
func (g *grid) each(headDim int, measure func(*rig) error) error {
	for _, group := range g.Groups {
		for _, threads := range g.Threads {
			team, err := host.NewTeam(g.cpus[:threads], true, func(j *job, task, thread int) { (*j)(task, thread) })
			if err != nil {
				return err
			}
			err = measure(&rig{set: g.set, team: team, Setting: Setting{
				FormatVersion: formatVersion, CPU: host.CPUName(), ISA: g.set.ISA().String(), KVDType: "fp16", DType: g.dtype.String(),
				Group: group, HeadDim: headDim, KVHeads: g.KVHeads, Threads: threads, Rounds: g.Rounds,
			}})
			team.Close()
			if err != nil {
				return err
			}
		}
	}
	return nil
}

type job func(task, thread int)

// rig is the pinned threads of one row.
type rig struct {
	Setting
	set  *kernels.Set
	team *host.Team[job]
}

// alternate runs the passes in turn, for every round, and returns each one's median time in seconds.
func (r *rig) alternate(ctx context.Context, passes ...func()) ([]float64, error) {
	times := make([][]float64, len(passes))
	for range r.Rounds {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		for i, pass := range passes {
			start := time.Now()
			pass()
			r.team.Wait(r.team.Flush())
			times[i] = append(times[i], time.Since(start).Seconds())
		}
	}
	medians := make([]float64, len(passes))
	for i, x := range times {
		slices.Sort(x)
		medians[i] = (x[len(x)/2] + x[(len(x)-1)/2]) / 2
	}
	return medians, nil
}

// attention returns a pass over every layer of an arena, and the rows in which it leaves the last layer's output.
func (r *rig) attention(shape *step.Shape, arena *kvstore.Arena, queries []step.Query, qkv step.Rows) (pass func(), out step.Rows) {
	layers := arena.Layout().Layers()
	runner := attend.NewRunner(r.set, step.Uniform(*shape, layers), arena, r.Threads)
	runner.Plan(queries)
	out = step.Packed(make([]float32, len(qkv.Data)/shape.QKVCols()*shape.PartialCols()), shape.PartialCols())
	return func() {
		for layer := range layers {
			for _, phase := range []attend.Phase{attend.Attend, attend.Merge} {
				r.submit(runner, attend.Call{Phase: phase, Layer: layer, QKV: qkv, Out: out})
			}
		}
	}, out
}

// submit gives the team the tasks of one call.
func (r *rig) submit(runner *attend.Runner, call attend.Call) {
	r.team.Submit(func(task, thread int) { runner.Run(&call, task, thread) }, runner.Tasks(&call))
}

// multiplyAdds returns a pass of about so many operations in registers, and where it leaves their exact number.
// It should be as long as the pass that it is compared with, so that interruptions hit both alike.
func (r *rig) multiplyAdds(operations int64) (pass func(), done *atomic.Int64) {
	tasks, done := peakTasks*r.Threads, new(atomic.Int64)
	steps := int(operations/r.set.MultiplyAdd(1))/tasks + 1
	return func() {
		done.Store(0)
		r.team.Submit(func(_, _ int) { done.Add(r.set.MultiplyAdd(steps)) }, tasks)
	}, done
}

// operations returns those of attention's two matrix products, over so many context tokens of one layer.
func operations(shape *step.Shape, tokens int) int64 {
	return 4 * int64(tokens) * int64(shape.Heads*shape.HeadDim)
}

// agree reports the first difference between two sets of result rows that rounding does not explain.
func agree(what string, shape *step.Shape, got, want []float32) error {
	outputs := shape.Heads * shape.HeadDim
	outputLimit, logSumLimit := float32(1e-4), float32(1e-4)
	if shape.BFloat16 || shape.Format == step.KVInt8 {
		outputLimit = max(outputLimit, 0.03*slices.Max(want[:outputs]), -0.03*slices.Min(want[:outputs]))
		logSumLimit = 0.05
	}
	for i := range want {
		limit := outputLimit
		if i%shape.PartialCols() >= outputs {
			limit = logSumLimit
		}
		if difference := got[i] - want[i]; !(max(difference, -difference) <= limit) {
			return fmt.Errorf("%s gave %v, and not %v", what, got[i], want[i])
		}
	}
	return nil
}
