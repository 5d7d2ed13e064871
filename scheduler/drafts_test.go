package scheduler

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/nearkv/nearkv/device/sim"
	"github.com/nearkv/nearkv/internal/race"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/shapes"
)

// longLoad is some long requests that come at once, for Llama 3.1 8B.
type longLoad struct {
	card                    sim.Card
	sequences, prompt, pool int
	workers                 int
}

const longOutput = 600

func (l longLoad) String() string {
	return fmt.Sprintf("%s_%dx%d_pool%d_workers%d", l.card.Name, l.sequences, l.prompt, l.pool, l.workers)
}

// run returns the seconds that a load takes, with so many tokens in each answer.
func (l longLoad) run(t *testing.T, config Config, output int, acceptance float64) (float64, step.Stats) {
	m, err := shapes.Config("llama-3-8b")
	must(t, err)
	config.Model, config.DeviceKVTokens, config.MaxModelLen, config.MaxNumBatchedTokens = "llama-3-8b", l.pool, l.prompt+2*output, 2048
	config.NoEnablePrefixCaching = true
	rig := &sim.Rig{Card: l.card, DType: step.Float16, Acceptance: acceptance}
	for range l.workers {
		rig.Hosts = append(rig.Hosts, sim.Host{Processor: sim.Socket, KVBytes: 256 << 30, Latency: 2 * time.Microsecond})
	}
	v, err := Simulate(config, m, rig)
	must(t, err)
	rng, start := rand.New(rand.NewPCG(7, 7)), v.Now()
	for range l.sequences {
		must(t, v.Submit(&step.Request{Prompt: distinct(l.prompt), MaxTokens: max(1, output*(90+rng.IntN(21))/100), Sink: discard}))
	}
	for ran := true; ran; {
		ran, err = v.Step()
		must(t, err)
	}
	return (v.Now() - start).Seconds(), v.Stats()
}

const selfOnly = `{"method": "self"}`

// longLoads gives each card pools that hold all of the sequences, some and none, and some loads several workers.
func longLoads() (loads []longLoad) {
	for _, card := range []sim.Card{sim.T4, sim.A10G, sim.H100} {
		for _, size := range [][2]int{{1, 8000}, {1, 128_000}, {4, 32_000}, {8, 8000}, {32, 8000}} {
			sequences, prompt := size[0], size[1]
			all := sequences * (prompt + 2*longOutput) * 11 / 10
			for _, pool := range []int{all, all * 2 / 5, prompt * 7 / 8} {
				loads = append(loads, longLoad{card, sequences, prompt, pool, 1})
			}
		}
		loads = append(loads, longLoad{card, 1, 128_000, 16_000, 4}, longLoad{card, 4, 32_000, 40_000, 4}, longLoad{card, 2, 128_000, 140_000, 8})
	}
	return loads
}

func workerShare(s step.Stats) float64 {
	return float64(s.Workers.AttendedTokens) / float64(s.Workers.AttendedTokens+s.Device.AttendedTokens)
}

// Gains are of the time that the answers add to the prompts, which would otherwise hide them.
func TestSelfDraftsPayInVirtualTime(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	offloadsMore := longLoad{sim.A10G, 4, 32_000, 58_432, 1}
	loads := []longLoad{{sim.T4, 8, 8000, 32_384, 1}, offloadsMore, {sim.A10G, 8, 8000, 80_960, 1}, {sim.H100, 1, 128_000, 16_000, 4}}
	fixedLengths := map[float64][]int{0.5: {1}, 0.85: {2}, 0.95: {7}}
	if *allLoads {
		loads, fixedLengths = longLoads(), map[float64][]int{0.5: {1, 2}, 0.85: {1, 2, 4}, 0.95: {2, 4, 7}}
	}
	for _, l := range loads {
		t.Run(l.String(), func(t *testing.T) {
			t.Parallel()
			prefill, _ := l.run(t, Config{}, 1, 0)
			plain, plainStats := l.run(t, Config{}, longOutput, 0)
			for _, acceptance := range []float64{0, 0.5, 0.85, 0.95} {
				gainWith := func(drafts string) (float64, step.Stats) {
					seconds, stats := l.run(t, Config{SpeculativeConfig: drafts}, longOutput, acceptance)
					return (plain - prefill) / (seconds - prefill), stats
				}
				gain, stats := gainWith(selfOnly)
				var best float64
				for _, length := range fixedLengths[acceptance] {
					fixed, _ := gainWith(fmt.Sprintf(`{"method": "self", "fixed_length": true, "num_speculative_tokens": %d}`, length))
					best = max(best, fixed)
				}
				share, plainShare := workerShare(stats), workerShare(plainStats)
				line := fmt.Sprintf("predicted for %v at acceptance %v: %.3fx, and with the best fixed length %.3fx; workers attend %.2f, and without drafts %.2f",
					l, acceptance, gain, best, share, plainShare)
				if !(gain >= 0.97 && gain >= 0.9*best) || l == offloadsMore && acceptance > 0.8 && !(share > plainShare+0.05) {
					t.Error(line)
				} else {
					t.Log(line)
				}
			}
		})
	}
}

func TestASequenceThatOutgrowsTheDeviceStillDrafts(t *testing.T) {
	if race.Enabled {
		t.Skip("it runs on one goroutine, and the audit is slow")
	}
	l := longLoad{sim.H100, 1, 3800, 4096, 1}
	const output = 6000
	plain, _ := l.run(t, Config{}, output, 0)
	drafted, stats := l.run(t, Config{SpeculativeConfig: selfOnly}, output, 0.95)
	if !(plain/drafted > 1.05 && workerShare(stats) < 0.5) { // most of it stays on the device
		t.Errorf("drafts are predicted to give %.2fx, with %.2f of attention on the worker", plain/drafted, workerShare(stats))
	}
}
