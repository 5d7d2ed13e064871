package scheduler

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/rworker"
)

// These benchmarks give the figures of docs/speculation.md. NEARKV_BENCH_MODEL names another model than SmolLM2.

const longContext, benchOutput = 6144, 160

// realTexts is prompts for a real model.
type realTexts struct {
	dir         string
	prose, code []step.Token
	edit        []step.Token // asks for a file back, with one name changed
}

func loadTexts(b *testing.B) realTexts {
	dir := testmodel.Fetch(b, cmp.Or(os.Getenv("NEARKV_BENCH_MODEL"), testmodel.SmolLM2))
	tok, err := tokenizer.Load(dir)
	must(b, err)
	encode := func(text string) []step.Token {
		tokens, err := tok.Encode(text, true)
		must(b, err)
		return tokens
	}
	code := testmodel.Code(b)
	start := strings.Index(code, "func redirectBehavior(")
	file := code[start : start+3000]
	edited := strings.ReplaceAll(file[:strings.Index(file, "case 307")], "redirectMethod", "method")
	return realTexts{
		dir: dir, prose: encode(testmodel.Prose(b)[20_000:80_000])[:longContext], code: encode(code[:60_000])[:longContext],
		edit: encode("```go\n" + file + "\n```\n\nThe same file, with redirectMethod renamed to method:\n\n```go\n" + edited),
	}
}

// timedAnswer generates tokens, and returns them with their rate after the first.
func timedAnswer(b *testing.B, e service, request step.Request) (tokens []step.Token, perSecond float64) {
	var first, last time.Time
	a := &answer{done: make(chan struct{}), onToken: func(int) {
		last = time.Now()
		first = cmp.Or(first, last)
	}}
	request.MaxTokens, request.IgnoreEOS, request.Sink, request.Sampling.TopP = cmp.Or(request.MaxTokens, benchOutput), true, a, 1
	must(b, e.Submit(b.Context(), &request))
	<-a.done
	must(b, a.err)
	return drawn(a), float64(len(a.samples)-1) / last.Sub(first).Seconds()
}

func BenchmarkSelfAcceptance(b *testing.B) {
	texts := loadTexts(b)
	worker, _ := startWorker(b, rworker.Config{Listen: "127.0.0.1:0", KVMemory: 2 << 30})
	e := startEngine(b, Config{
		Model: texts.dir, Device: "cpu", Workers: worker, OffloadRatio: "1", DeviceKVTokens: 2048, MaxModelLen: 8192,
		SpeculativeConfig: `{"method": "self", "fixed_length": true}`,
	})
	for _, text := range []struct {
		name   string
		tokens []step.Token
	}{{"prose", texts.prose}, {"code", texts.code}} {
		for _, temperature := range []float32{0, 1} {
			b.Run(fmt.Sprintf("%s/temperature=%v", text.name, temperature), func(b *testing.B) {
				countAccepted(b, e, func(round int) {
					prompt := text.tokens[:longContext-32*(round%4)]
					timedAnswer(b, e, step.Request{Prompt: prompt, Sampling: step.Sampling{Temperature: temperature, Seed: uint64(round)}})
				})
			})
		}
	}
	// The prompt ends with the start of a passage that lies at least 1,700 tokens back. The answer counts only while it is that passage.
	b.Run("quote", func(b *testing.B) {
		const cue = 64
		countAccepted(b, e, func(round int) {
			for _, at := range []int{600, 1400, 2800, 3300, 3800, 4300} {
				source := texts.code[at+8*round:]
				q := &quoter{answer: answer{done: make(chan struct{})}, rest: source[cue:]}
				must(b, e.Submit(b.Context(), &step.Request{Prompt: slices.Concat(texts.code, source[:cue]), MaxTokens: benchOutput, Sampling: step.Sampling{TopP: 1}, Sink: q}))
				<-q.done
				must(b, q.err)
			}
		})
	})
}

// quoter ends its request at the first token that leaves a text.
type quoter struct {
	answer
	rest []step.Token
}

func (q *quoter) Emit(sample *step.Sample, _ bool) bool {
	want := q.rest[0]
	q.rest = q.rest[1:]
	return sample.Token != want
}

func countAccepted(b *testing.B, e service, run func(round int)) {
	before := e.Stats()
	for round := 0; b.Loop(); round++ {
		run(round)
	}
	after := e.Stats()
	hits, drafts := float64(accepted(&after)-accepted(&before)), float64(after.Drafts.Drafts-before.Drafts.Drafts)
	whole := float64(after.Drafts.Accepted[defaultDraft-1] - before.Drafts.Accepted[defaultDraft-1])
	b.ReportMetric(float64(after.Workers.AttendedTokens-before.Workers.AttendedTokens)/float64(after.WorkerReadTokens-before.WorkerReadTokens), "tokens/read")
	b.ReportMetric(hits/(hits+drafts-whole), "acceptance")
	b.ReportMetric(float64(after.GeneratedTokens-before.GeneratedTokens), "tokens")
}

// slowLink returns an address that leads to another, with a delay each way.
func slowLink(b *testing.B, to string, delay time.Duration) string {
	listener, err := new(net.ListenConfig).Listen(b.Context(), "tcp", "127.0.0.1:0")
	must(b, err)
	b.Cleanup(func() { must(b, listener.Close()) })
	go func() {
		for {
			near, err := listener.Accept()
			if err != nil {
				return
			}
			far, err := new(net.Dialer).DialContext(b.Context(), "tcp", to)
			if err != nil {
				return
			}
			go relay(near, far, delay)
			go relay(far, near, delay)
		}
	}()
	return listener.Addr().String()
}

func relay(from, to net.Conn, delay time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 1024)
	go func() {
		for p := range packets {
			time.Sleep(time.Until(p.due))
			_, _ = to.Write(p.data) // the reader of that side sees any error too
		}
		_ = to.Close()
	}()
	defer close(packets)
	for buffer := make([]byte, 256<<10); ; {
		n, err := from.Read(buffer)
		if err != nil {
			return
		}
		packets <- packet{slices.Clone(buffer[:n]), time.Now().Add(delay)}
	}
}

// reseeding draws anew in every step, so that a guess has nothing in common with the draw that verifies it.
type reseeding struct{}

func (reseeding) Steer(sampling *step.Sampling) (bool, error) {
	sampling.Seed++
	return true, nil
}

func (reseeding) SteerDraft([]step.Token, *step.Sampling) bool { return true }

// BenchmarkSpeculation has two engines take turns, which differ only in --speculative-config.
func BenchmarkSpeculation(b *testing.B) {
	texts := loadTexts(b)
	sampled, rejected := step.Sampling{Temperature: 1}, step.Sampling{Temperature: 100}
	offloaded := map[string]step.Request{
		"prose":    {Prompt: texts.prose, Sampling: sampled},
		"code":     {Prompt: texts.code, Sampling: sampled},
		"rejected": {Prompt: texts.prose, Sampling: rejected, Guide: reseeding{}, MaxTokens: 2 * benchOutput},
	}
	for _, c := range []struct {
		name     string
		delay    time.Duration
		pool     int
		requests map[string]step.Request
	}{
		{"device", 0, 8192, map[string]step.Request{"edit": {Prompt: texts.edit}, "rejected": {Prompt: texts.edit, Sampling: rejected}}},
		{"local-worker", 0, 1024, offloaded},
		{"remote-worker", time.Millisecond, 1024, offloaded},
	} {
		b.Run(c.name, func(b *testing.B) {
			var engines []service
			for _, config := range []string{"none", cmp.Or(os.Getenv("NEARKV_BENCH_DRAFTS"), "auto")} {
				worker, _ := startWorker(b, rworker.Config{Listen: "127.0.0.1:0", KVMemory: 2 << 30})
				if c.delay > 0 {
					worker = slowLink(b, worker, c.delay)
				}
				engines = append(engines, startEngine(b, Config{Model: texts.dir, Device: "cpu", Workers: worker, DeviceKVTokens: c.pool, MaxModelLen: 8192, SpeculativeConfig: config},
					func(s *settings) { s.noSharedMemory = c.delay > 0 }))
			}
			for _, name := range []string{"edit", "prose", "code", "rejected"} {
				if request, ok := c.requests[name]; ok {
					b.Run(name, func(b *testing.B) { compareSpeeds(b, engines[0], engines[1], request) })
				}
			}
		})
	}
}

func compareSpeeds(b *testing.B, plain, drafting service, request step.Request) {
	var without, with, rounds float64
	before := drafting.Stats()
	for ; b.Loop(); rounds++ {
		request.Sampling.Seed = uint64(rounds) << 32
		_, rate := timedAnswer(b, plain, request)
		without += 1 / rate
		_, rate = timedAnswer(b, drafting, request)
		with += 1 / rate
	}
	after := drafting.Stats()
	generated := float64(after.GeneratedTokens - before.GeneratedTokens)
	b.ReportMetric(rounds/without, "plain-tokens/s")
	b.ReportMetric(without/with, "x")
	b.ReportMetric(float64(after.Drafts.Tokens-before.Drafts.Tokens)/generated, "drafted")
	b.ReportMetric(float64(accepted(&after)-accepted(&before))/generated, "accepted")
}
