package sweep

import (
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/bench/results"
)

var everything = axes{
	strategies: []string{"gpu-only", "stream", "delayed", "auto"}, ratios: []string{"0", "0.5", "auto"},
	workers: []workers{{"2", 2}}, depths: []int{1, 4}, pools: []int{64}, threads: []int{1},
}

func TestEachPossibleSettingRunsOnceAndTheRestAreCounted(t *testing.T) {
	g := newGrid(everything, []workload{{name: "L"}})
	var got []string
	for _, r := range slices.Concat(g.servers...) {
		got = append(got, label(r.setting()))
	}
	// Of the 24 combinations 8 run, after the baseline without interference.
	want := `gpu-only, pool 64; L
gpu-only, pool 64, interference 1; L
stream, ratio auto, workers 2, pool 64, interference 1; L
delayed, ratio 0.5, workers 2, depth 1, pool 64, interference 1; L
delayed, ratio 0.5, workers 2, depth 4, pool 64, interference 1; L
delayed, ratio auto, workers 2, depth 1, pool 64, interference 1; L
delayed, ratio auto, workers 2, depth 4, pool 64, interference 1; L
auto, ratio 0.5, workers 2, pool 64, interference 1; L
auto, ratio auto, workers 2, pool 64, interference 1; L
Left out 7 of the combinations: delay depth is varied only for delayed.
Left out 2 of the combinations: gpu-only cannot have a ratio above 0.
Left out 2 of the combinations: stream attends on the device, so it cannot have a ratio above 0.
Left out 5 of the combinations: they repeat another setting (ratio 0 and no workers both mean gpu-only).`
	if got := strings.Join(append(got, g.notes()...), "\n"); got != want {
		t.Errorf("got:\n%s", got)
	}
}

func TestSteadyDriftFavoursNoSetting(t *testing.T) {
	g := newGrid(everything, []workload{{name: "L"}, {name: "M"}})
	runs, ages := g.order(4, true), map[results.Setting]int{}
	for i, r := range runs {
		ages[r.setting()] += i
	}
	for setting, age := range ages {
		if age != 2*(len(runs)-1) {
			t.Errorf("%s runs at a mean position of %v among %d", label(setting), float64(age)/4, len(runs))
		}
	}
	if interleaved, grouped := starts(runs), starts(g.order(4, false)); len(ages) != 18 || interleaved != 4*8-3 || grouped != 8 {
		t.Errorf("%d settings take %d starts, or %d without interleaving", len(ages), interleaved, grouped)
	}
}

func TestAServerGetsOnlyTheFlagsThatItTakes(t *testing.T) {
	user := []Flag{
		{Name: "dtype", Value: "half"}, {Name: "kv-cache-dtype", Value: "int8"}, {Name: "tpot-slo", Value: "1s"}, {Name: "gpu-memory-utilization", Value: "0.5"},
	}
	for e, want := range map[engine]string{
		baseline(64):                             "--strategy=gpu-only --offload-ratio=0 --workers=none --speculative-config=none --device-kv-tokens=64 --dtype=half",
		{"delayed", "1", workers{"2", 2}, 3, 64}: "--strategy=delayed --offload-ratio=1 --workers=2 --speculative-config=none --delay-depth=3 --device-kv-tokens=64 --dtype=half --kv-cache-dtype=int8",
		{auto, auto, workers{auto, 1}, 0, 0}:     "--strategy=auto --offload-ratio=auto --workers=auto --speculative-config=none --dtype=half --kv-cache-dtype=int8 --tpot-slo=1s --gpu-memory-utilization=0.5",
	} {
		if got := strings.Join(e.args(user), " "); got != want {
			t.Errorf("got %s\nwant %s", got, want)
		}
	}
	if args := strings.Join(baseline(64).args([]Flag{{Name: "kv-cache-dtype", Value: "fp8"}}), " "); !strings.HasSuffix(args, "--kv-cache-dtype=fp8") {
		t.Errorf("the baseline lost its FP8: %s", args)
	}
}

func TestTheBaselineHasEveryDrafterThatNeedsNoWorker(t *testing.T) {
	for given, want := range map[string][2]string{
		"auto":                    {`{"method":"auto"}`, `{"method":"auto"}`},
		`{"method":"ngram"}`:      {`{"method":"ngram"}`, `{"method":"ngram"}`},
		`{"method":"self"}`:       {"none", `{"method":"self"}`},
		`{"resident_tokens":512}`: {"{}", `{"resident_tokens":512}`},
	} {
		for i, e := range []engine{baseline(64), {"serial", "1", workers{"2", 2}, 0, 64}} {
			args := strings.Join(e.args([]Flag{{Name: speculationFlag, Value: given}}), " ")
			if strings.Count(args, speculationFlag) != 1 || !strings.Contains(args, speculationFlag+"="+want[i]) {
				t.Errorf("%s gives %s", given, args)
			}
		}
	}
}

func TestOnlyServersWhoseWorkersAttendAreSparse(t *testing.T) {
	one := workers{auto, 1}
	for e, want := range map[engine]bool{baseline(64): false, {"stream", auto, one, 0, 0}: false, {auto, "0", one, 0, 0}: false, {auto, "1", one, 0, 0}: true} {
		if args := strings.Join(e.args([]Flag{{Name: sparseFlag, Value: "512"}}), " "); strings.Contains(args, sparseFlag) != want {
			t.Error(args)
		}
	}
}
