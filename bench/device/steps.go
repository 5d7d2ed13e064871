package device

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	prefillRounds = 5 // after one that warms up
	warmSteps     = 3 // the first of them captures the graph
	// The engine starts on a batch's first request while the others are being submitted.
	// If it gets further ahead than spareSteps, the batch is run again.
	spareSteps = 16
	maxTries   = 20
	// repeatedTail is how often a prompt repeats its last token, for an n-gram to be found in it.
	repeatedTail = 8
)

// timer times an engine's steps by the tokens that they yield.
type timer struct {
	service step.Service
	work    work
	topP    float32
	drafted int // tokens that a sequence verifies in each step
	rng     *rand.Rand
}

func newTimer(service step.Service, w work, topP float32) timer {
	return timer{service: service, work: w, topP: topP, rng: rand.New(rand.NewPCG(1, 1))}
}

// sample is one step in which every sequence of a batch decoded, and nothing else ran.
type sample struct {
	seconds       float64
	contextTokens int
	kvBytes       int64
}

// batch follows requests that run together. Only the engine's loop changes it.
type batch struct {
	group
	work    work
	drafted int
	wanted  int   // samples, after which every request stops
	lengths []int // [request]: its tokens so far
	yielded int   // tokens since the last request's previous one
	start   time.Time
	first   time.Time // the last request's first token
	latest  time.Time // and its latest
	samples []sample
}

// sink is one request of a batch.
type sink struct {
	*batch
	index int
}

// Emit relies on the engine's serving requests in order: the last request's token ends
// a step, and once that request has one, no prompt is left to prefill.
func (s sink) Emit(drawn *step.Sample, _ bool) (stop bool) {
	s.lengths[s.index]++
	s.yielded++
	if s.index == len(s.lengths)-1 && !drawn.More {
		now := time.Now()
		if s.first.IsZero() {
			s.first = now
		} else if s.yielded == len(s.lengths)*(1+s.drafted) && len(s.samples) < s.wanted {
			taken := sample{seconds: now.Sub(s.latest).Seconds()}
			for _, length := range s.lengths { // the token just drawn was not attended to
				taken.contextTokens += length - 1
				taken.kvBytes += s.work.kvBytes(length - 1)
			}
			s.samples = append(s.samples, taken)
		}
		s.latest, s.yielded = now, 0
	}
	return len(s.samples) == s.wanted
}

// run submits fresh random prompts, which no cache can hold, and waits for their end.
func (t timer) run(ctx context.Context, size, promptTokens, maxTokens, wanted int) (*batch, error) {
	b := &batch{work: t.work, drafted: t.drafted, wanted: wanted, lengths: slices.Repeat([]int{promptTokens}, size), samples: make([]sample, 0, wanted)}
	requests := make([]step.Request, size)
	for i := range requests {
		requests[i] = randomRequest(t.rng, t.work.Vocab, promptTokens, maxTokens, t.topP, sink{b, i})
		if t.drafted > 0 {
			repeatLast(&requests[i])
		}
	}
	b.start = time.Now()
	err := b.serve(ctx, t.service, requests)
	return b, cmp.Or(ctx.Err(), err)
}

// prefill times a prompt from its submission to its first token.
func (t timer) prefill(ctx context.Context, tokens int) (Prefill, error) {
	var times []float64
	for range 1 + prefillRounds {
		b, err := t.run(ctx, 1, tokens, 1, 0)
		if err != nil {
			return Prefill{}, err
		}
		times = append(times, b.first.Sub(b.start).Seconds())
	}
	times = slices.Sorted(slices.Values(times[1:]))
	seconds, flops := times[len(times)/2], t.work.prefillFLOPs(tokens)
	return Prefill{
		Tokens: tokens, Rounds: len(times), Timing: Timing{1e3 * seconds, 1e3 * times[0], 1e3 * times[len(times)-1]},
		TokenRate: float64(tokens) / seconds, FLOPs: flops, Rate: flops / seconds / 1e12,
	}, nil
}

// decode reports the median step of a batch, with the bytes that this very step read.
func (t timer) decode(ctx context.Context, size int, s settings) (Decode, error) {
	for range maxTries {
		b, err := t.run(ctx, size, s.Context, s.decodeTokens()-s.Context, warmSteps+s.DecodeSteps)
		if err != nil {
			return Decode{}, err
		}
		if len(b.samples) == b.wanted {
			decode := summarise(b.samples[warmSteps:], size, t.work.weightBytes(size*(1+t.drafted)))
			decode.TokenRate *= float64(1 + t.drafted)
			return decode, nil
		}
	}
	return Decode{}, errors.New("the sequences never decoded together for long enough: run on a quieter host")
}

func summarise(samples []sample, size int, weightBytes int64) Decode {
	slices.SortFunc(samples, func(a, b sample) int { return cmp.Compare(a.seconds, b.seconds) })
	median := samples[len(samples)/2]
	return Decode{
		Batch: size, ContextTokens: median.contextTokens, Steps: len(samples),
		Timing:    Timing{1e3 * median.seconds, 1e3 * samples[0].seconds, 1e3 * samples[len(samples)-1].seconds},
		TokenRate: float64(size) / median.seconds, WeightBytes: weightBytes, KVBytes: median.kvBytes,
		Rate: float64(weightBytes+median.kvBytes) / median.seconds / 1e9,
	}
}
