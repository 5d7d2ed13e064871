package scheduler

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/testmodel"
	"github.com/nearkv/nearkv/rworker"
	"github.com/nearkv/nearkv/scheduler/dns"
)

func (e service) until(t *testing.T, what string, holds func(step.Stats) bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(e.Stats()); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("never true: %s, with %+v", what, e.Stats())
		}
	}
}

// change runs between two steps, or beside one.
func (e service) change(do func()) {
	e.mu.Lock()
	defer e.mu.Unlock()
	do()
	e.work.Signal()
}

// gate is a guide that holds its requests at some tokens, while the engine goes on.
type gate struct {
	answer *answer
	limit  *atomic.Int64
}

func (g gate) Steer(*step.Sampling) (bool, error) {
	return len(g.answer.samples) < int(g.limit.Load()), nil
}

func (gate) SteerDraft([]step.Token, *step.Sampling) bool { return false }

// held starts requests of 60 tokens, and returns a function that lets each reach some number.
func held(t *testing.T, e service, prompts ...[]step.Token) (answers []*answer, reach func(tokens int)) {
	var limit atomic.Int64
	for i, prompt := range prompts {
		a := &answer{prompt: prompt, done: make(chan struct{})}
		sampling := step.Sampling{Temperature: 1, TopP: 1, Seed: uint64(i), Logprobs: true, TopLogprobs: 5}
		must(t, e.Submit(t.Context(), &step.Request{Prompt: prompt, MaxTokens: 60, IgnoreEOS: true, Sampling: sampling, Sink: a, Guide: gate{a, &limit}}))
		answers = append(answers, a)
	}
	return answers, func(tokens int) {
		t.Helper()
		limit.Store(int64(tokens))
		e.until(t, "the tokens come", func(s step.Stats) bool { return s.GeneratedTokens == uint64(tokens*len(prompts)) })
	}
}

func socketWorker(t *testing.T, name string) rworker.Config {
	return rworker.Config{Listen: "unix:" + filepath.Join(t.TempDir(), name), KVMemory: 1 << 20}
}

func TestWorkersThatAreLostAndReturnCostNoAnswer(t *testing.T) {
	fixture := testmodel.Named(t, "llama2")
	configs := []rworker.Config{socketWorker(t, "a"), socketWorker(t, "b")}
	a, stopA := startWorker(t, configs[0])
	b, stopB := startWorker(t, configs[1])
	e := startEngine(t, Config{Model: fixture.Dir, Device: anyDevice(), Workers: a + "," + b, OffloadRatio: "1"})
	answers, reach := held(t, e, fixture.Tokens[:40], fixture.Tokens[50:59])
	reach(10)
	stopA()
	reach(20)
	stopB()
	reach(30)
	alone := e.Stats()
	if alone.WorkersDown != 2 || alone.WorkerLosses != 2 || alone.LostTokens < 49+20 || alone.Device.AttendedTokens == 0 || e.Err() != nil {
		t.Errorf("with no worker: %+v", alone)
	}
	startWorker(t, configs[1])
	e.until(t, "one returns", func(s step.Stats) bool { return s.WorkersUp == 1 && s.WorkerJoins == 1 })
	reach(60)
	stats := verify(t, e, append(answers, ask(t.Context(), t, e, fixture.Tokens[3:20], 9, nil)))
	if stats.Workers.AttendedTokens == alone.Workers.AttendedTokens || len(e.core.Pools()) != 3 {
		t.Errorf("it was not used, or has a new place: %+v", stats)
	}
}

func TestWhatNoLongerFitsWaitsForAWorkerButNotForever(t *testing.T) {
	fixture, config := testmodel.Named(t, "llama"), socketWorker(t, "w")
	address, stop := startWorker(t, config)
	e := startEngine(t, Config{Model: fixture.Dir, Workers: address, DeviceKVTokens: 96}) // a page of it is the stream buffer
	lose := func() {
		stop()
		e.until(t, "it is lost", func(s step.Stats) bool { return s.WorkersDown == 1 && s.Workers.FreePages == 0 })
	}
	lose()
	long := ask(t.Context(), t, e, fixture.Tokens[:60], 30, nil)
	short := ask(t.Context(), t, e, fixture.Tokens[60:70], 9, nil)
	short.tokens()
	_, stop = startWorker(t, config)
	verify(t, e, []*answer{long, short})
	if len(long.samples) != 30 {
		t.Errorf("%d tokens", len(long.samples))
	}

	lose()
	long = ask(t.Context(), t, e, fixture.Tokens[:70], 30, nil)
	e.change(func() { e.workers.rejoinGrace = 0 })
	long.tokens()
	for _, err := range []error{long.err, e.Submit(t.Context(), &step.Request{Prompt: long.prompt, Sampling: step.Sampling{TopP: 1}})} {
		if refused, ok := errors.AsType[*step.RefusedError](err); !ok || refused.Kind != step.RefusedUnavailable || !strings.Contains(refused.Message, "only 64 fit") {
			t.Errorf("got %v", err)
		}
	}
}

func TestADrainRecomputesNothing(t *testing.T) {
	fixture := testmodel.Named(t, "llama2")
	for _, strategy := range [][2]string{{"1", "serial"}, {"0.5", "symmetric"}, {"auto", "delayed"}} {
		t.Run(fmt.Sprint(strategy), func(t *testing.T) {
			config := rworker.Config{Listen: "127.0.0.1:0", KVMemory: 1 << 20, DrainTimeout: time.Hour}
			a, drainA := startWorker(t, config)
			b, drainB := startWorker(t, config)
			e := startEngine(t, Config{Model: fixture.Dir, Device: anyDevice(), Workers: a + "," + b, OffloadRatio: strategy[0], Strategy: strategy[1], DeviceKVTokens: 320})
			answers, reach := held(t, e, fixture.Tokens[:90], fixture.Tokens[:70], fixture.Tokens[5:95], fixture.Tokens[9:99], fixture.Tokens[2:80])
			reach(10)
			e.change(func() {
				if e.core.Pools()[1].Active() == 0 { // the other was measured as much faster
					drainA, drainB = drainB, drainA
				}
			})
			drainA()
			reach(20)
			if stats := e.Stats(); stats.Moves == 0 || stats.WorkersUp != 1 {
				t.Errorf("after one drain: %+v", stats)
			}
			var second sync.WaitGroup // the device cannot take them all, so some end where they are
			second.Go(drainB)
			reach(60)
			second.Wait()
			if stats := verify(t, e, answers); stats.LostTokens+stats.WorkerLosses > 0 {
				t.Errorf("in the end: %+v", stats)
			}
		})
	}
}

func resolving(resolve func(context.Context, string) ([]string, string, error)) func(*settings) {
	return func(s *settings) { s.resolver = dns.Resolver{Resolve: resolve, Every: time.Millisecond} }
}

func TestWorkersFollowTheirName(t *testing.T) {
	fixture := testmodel.Named(t, "llama")
	flag, _ := startWorkers(t, 2, 1<<20)
	addresses := strings.Split(flag, ",")
	var records atomic.Pointer[[]string]
	var asked atomic.Int64
	resolve := func(context.Context, string) ([]string, string, error) {
		if asked.Add(1) == 2 { // start-up has had to wait
			records.Store(new(addresses[:1]))
		}
		if now := records.Load(); now != nil {
			return *now, "workers", nil
		}
		return nil, "workers", errors.New("the name server is down")
	}
	e := startEngine(t, Config{Model: fixture.Dir, Workers: "dns:///workers:7070", OffloadRatio: "1", WorkerWait: time.Minute}, resolving(resolve))
	answers, reach := held(t, e, fixture.Tokens[:40], fixture.Tokens[50:59])
	reach(10)
	records.Store(nil)
	for before := asked.Load(); asked.Load() < before+3; {
		reach(20)
	}
	records.Store(&addresses)
	e.until(t, "the second joins", func(s step.Stats) bool { return s.WorkersUp == 2 })
	records.Store(new(addresses[1:]))
	e.until(t, "the first leaves", func(s step.Stats) bool { return s.WorkersUp == 1 && s.WorkersDown == 0 })
	reach(60)
	if stats := verify(t, e, answers); stats.WorkerJoins != 1 || stats.LostTokens+stats.WorkerLosses+stats.Device.AttendedTokens > 0 {
		t.Errorf("got %+v", stats)
	}
	must(t, e.Close())
}

func TestAWorkerOutlastsAnswersThatBrieflyLackIt(t *testing.T) {
	address, _ := startWorkers(t, 1, 1<<20)
	var asked atomic.Int64
	resolve := func(context.Context, string) ([]string, string, error) {
		if asked.Add(1)%dns.MaxAbsences == 1 {
			return []string{address}, "workers", nil
		}
		return []string{}, "workers", errors.New("no such host")
	}
	e := startEngine(t, Config{Model: testmodel.Named(t, "llama").Dir, Workers: "workers:7070", OffloadRatio: "1"}, resolving(resolve))
	e.mu.Lock()
	first := e.workers.leases[0]
	e.mu.Unlock()
	e.until(t, "many answers have come", func(step.Stats) bool { return asked.Load() > 10*dns.MaxAbsences })
	if first.Leaving() || first.Err() != nil {
		t.Errorf("the worker was drained: %v", first.Err())
	}
	must(t, e.Close())
}
