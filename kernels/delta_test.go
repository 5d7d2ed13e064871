package kernels

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/nearkv/nearkv/internal/host"
)

func TestDeltaRuleMatchesFloat64(t *testing.T) {
	eachISA(t, func(t *testing.T, set *Set, rng *rand.Rand) {
		for _, size := range [][2]int{{1, 7}, {16, 32}, {5, 100}, {128, 128}, {33, 201}} {
			keys, dim := size[0], size[1]
			matrix, value := random(t, rng, keys*dim, 1), random(t, rng, dim, 1)
			token := DeltaToken{Query: random(t, rng, keys, 1), Key: random(t, rng, keys, 1), QueryScale: 0.05, KeyScale: 0.1, Decay: 0.75, Strength: 0.625}
			before, given := slices.Clone(matrix), slices.Clone(value)
			set.DeltaRule(matrix, value, guarded[float32](t, dim), &token)
			for col := range dim {
				var recalled, output float64
				for i, k := range token.Key {
					recalled += 0.1 * float64(k) * 0.75 * float64(before[i*dim+col])
				}
				for i, k := range token.Key {
					cell := 0.75*float64(before[i*dim+col]) + 0.1*float64(k)*0.625*(float64(given[col])-recalled)
					near(t, matrix[i*dim+col], cell, 1e-5, "matrix", size, i, col)
					output += 0.05 * float64(token.Query[i]) * cell
				}
				near(t, value[col], output, 1e-5, "output", size, col)
			}
		}
	})
}

// BenchmarkDeltaRule takes tokens through one of Qwen3.5's heads, with and without the kernel. Its figure is processor time.
func BenchmarkDeltaRule(b *testing.B) {
	const dim = 128
	for _, isa := range host.ISAs() {
		fused, blends := *For(isa), *For(isa)
		blends.deltaRule = nil
		for name, set := range map[string]*Set{"fused": &fused, "blends": &blends} {
			b.Run(isa.String()+"/"+name, func(b *testing.B) {
				matrix, value, change := aligned(dim*dim), aligned(dim), aligned(dim)
				token := DeltaToken{Query: ones[:dim], Key: ones[:dim], QueryScale: 0.01, KeyScale: 0.05, Decay: 0.9, Strength: 0.5}
				used := func() time.Duration {
					var t unix.Timespec
					_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &t) // that clock always exists
					return time.Duration(t.Nano())
				}
				start := used()
				for b.Loop() {
					copy(value, ones[:])
					set.DeltaRule(matrix, value, change, &token)
				}
				b.ReportMetric(float64(used()-start)/float64(b.N), "cpu-ns/op")
			})
		}
	}
}
