package scheduler

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"
	"strconv"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/rworker/auth"
	"github.com/nearkv/nearkv/scheduler/calibration"
	"github.com/nearkv/nearkv/scheduler/core"
	"github.com/nearkv/nearkv/scheduler/dns"
)

// Config configures an engine. Only Model is required. Each field up to
// MTLSCA is the flag of `nearkv serve` with the same name, and its zero
// value is that flag's default.
type Config struct {
	Model        string // a Hugging Face id, or a folder
	Revision     string
	DownloadDir  string // the cache of downloads, in place of HF_HUB_CACHE
	HFToken      string // the Hugging Face token, in place of HF_TOKEN
	LoadFormat   string // auto, safetensors, gguf or dummy
	Quantization string // a method that the checkpoint must have, or fp8 to quantise one at load
	DType        string // auto, float32, float16 or bfloat16
	KVCacheDType string // auto, float16, fp8, fp8_e4m3, fp8_e5m2 or int8

	SparseAttentionTokens int // lossy; 0 is exact attention

	Device               string // auto, cpu or cuda
	DeviceCPUs           string // a list such as "0-3"
	DeviceKVTokens       int
	GPUMemoryUtilization float64
	EnforceEager         bool

	CPUMoE        bool
	NCPUMoE       string // auto, or a number of layers
	StreamExperts string // auto, none, or a number of tokens

	MaxModelLen           int
	MaxNumSeqs            int
	MaxNumQueuedReqs      int
	MaxNumBatchedTokens   int
	NoEnablePrefixCaching bool

	Strategy             string // auto, gpu-only, serial, symmetric, asymmetric, delayed or stream
	TPOTSLO              string // a time such as 50ms, or none
	SpeculativeConfig    string // auto, none, or a JSON object
	DelayDepth           int
	TraceOut             string // a file
	OffloadRatio         string // auto, or a number from 0 to 1
	Workers              string // auto, none, a number of child processes, or addresses with commas between
	KVMemory             int64  // bytes for each child process
	WorkerTimeout        time.Duration
	WorkerSilenceTimeout time.Duration
	WorkerWait           time.Duration

	TokenFile                 string
	MTLSCert, MTLSKey, MTLSCA string // files

	// Policy, if set, decides placement and strategy. It needs workers, with Strategy and OffloadRatio at auto.
	Policy Policy

	// Command is the nearkv program that child workers run. By default it is found on the PATH.
	Command  []string
	Log      *zap.Logger
	Progress io.Writer // shows downloads
}

// Defaults and limits.
const (
	defaultMaxNumSeqs    = 256
	defaultMaxWaiting    = 16384
	defaultWorkerTimeout = time.Minute

	maxRows       = 1 << 16
	maxTokens     = 1 << 30 // in a pool or a context
	maxChildren   = 256
	maxDelayDepth = 1024
	maxQueued     = 1 << 20
)

// freePlacement is the ratio of --offload-ratio auto.
const freePlacement = -1

// settings is a Config that has been checked and parsed.
type settings struct {
	Config
	dummy       bool
	dtype       *step.DType   // nil takes the checkpoint's
	kvFormat    step.KVFormat // on workers
	deviceCPUs  host.CPUs     // nil leaves the threads unpinned
	ratio       float64
	strategy    step.Strategy
	tpot        time.Duration
	spawns      bool
	children    int // 0 is one for each NUMA node
	addresses   []string
	experts     expertSettings
	speculation speculationSettings
	poolFlag    string // the flag that sizes the device's pool

	// No flag sets these.
	resolver             dns.Resolver
	saveCalibrationAfter time.Duration
	noSharedMemory       bool
}

// Check reports what NewEngine would find wrong with a Config itself, so that
// the command line can list it beside its other mistakes.
func Check(config Config) error {
	_, err := config.parse()
	return err
}

func (c Config) parse() (*settings, error) {
	s := &settings{Config: c, poolFlag: "--device-kv-tokens", resolver: dns.System(), saveCalibrationAfter: calibration.WorthSaving}
	s.Log = cmp.Or(c.Log, zap.NewNop())
	s.MaxNumSeqs = cmp.Or(c.MaxNumSeqs, defaultMaxNumSeqs)
	s.MaxNumQueuedReqs = cmp.Or(c.MaxNumQueuedReqs, s.MaxNumSeqs+defaultMaxWaiting)
	s.WorkerTimeout = cmp.Or(c.WorkerTimeout, defaultWorkerTimeout)
	if len(c.Command) == 0 {
		s.Command = []string{"nearkv"}
	}
	return s, errors.Join(
		s.parseModel(), s.parseDevice(), s.parseWorkers(), s.parsePlacement(), s.parseKVFormat(), s.parseLatency(),
		s.parseSparse(), s.parseExperts(), s.parseSpeculation(), s.checkPool(),
		within("--max-model-len", c.MaxModelLen, 2, maxTokens),
		within("--max-num-seqs", c.MaxNumSeqs, 1, maxRows),
		within("--max-num-queued-reqs", c.MaxNumQueuedReqs, 1, maxQueued),
		within("--max-num-batched-tokens", c.MaxNumBatchedTokens, 1, maxRows),
		within("--device-kv-tokens", c.DeviceKVTokens, step.PageTokens, maxTokens))
}

func (s *settings) checkPool() error {
	if s.DeviceKVTokens != 0 && s.GPUMemoryUtilization != 0 {
		return errors.New("--device-kv-tokens and --gpu-memory-utilization both size the device's KV pool: drop one of them")
	}
	return nil
}

func (s *settings) maxSampled() int {
	return (&core.Config{MaxSeqs: s.MaxNumSeqs, MaxRows: s.MaxNumBatchedTokens, Speculation: s.speculation.Speculation}).MaxSampled()
}

// fullPages returns the most pages that are of use in a pool: as many sequences of the longest length as can run,
// or as the cache is likely to see again.
func (s *settings) fullPages(layout *step.Layout, maxModelLen int) int {
	sequences := s.MaxNumSeqs
	if !s.NoEnablePrefixCaching {
		sequences = max(sequences, defaultMaxNumSeqs)
	}
	return sequences * len(layout.Groups) * step.PagesFor(maxModelLen)
}

// within accepts zero too, which stands for the default.
func within(flag string, value, least, most int) error {
	if value != 0 && (value < least || value > most) {
		return fmt.Errorf("%s %d is out of range: use %d to %d", flag, value, least, most)
	}
	return nil
}

func oneOf(flag, value string, choices ...string) error {
	if value != "" && !slices.Contains(choices, value) {
		return fmt.Errorf("%s %q is not available: use one of %s", flag, value, strings.Join(choices, ", "))
	}
	return nil
}

func isAuto(value string) bool { return value == "" || value == "auto" }

func (s *settings) parseModel() error {
	if s.Model == "" {
		return errors.New("no model: give a Hugging Face id, a folder or a GGUF file")
	}
	s.dummy = s.LoadFormat == "dummy"
	dtypes := map[string]step.DType{
		"float32": step.Float32, "float": step.Float32, "float16": step.Float16, "half": step.Float16, "bfloat16": step.BFloat16,
	}
	var dtypeErr error
	if dtype, ok := dtypes[s.DType]; ok {
		s.dtype = &dtype
	} else {
		dtypeErr = oneOf("--dtype", s.DType, "auto", "float32", "float16", "bfloat16")
	}
	return errors.Join(dtypeErr, checkpoint.CheckQuantisationFlag(s.Quantization), oneOf("--load-format", s.LoadFormat, "auto", "safetensors", "gguf", "dummy"))
}

func (s *settings) parseDevice() (err error) {
	if s.DeviceCPUs != "" {
		s.deviceCPUs, err = host.SelectCPUs(s.DeviceCPUs)
		if err != nil {
			return fmt.Errorf("--device-cpus: %w", err)
		}
	}
	_, err = host.ChooseISA() // before any download
	return err
}

func (s *settings) parseWorkers() error {
	count, notNumber := strconv.Atoi(s.Workers)
	switch {
	case isAuto(s.Workers):
		s.spawns = true
	case notNumber == nil:
		s.spawns = count > 0
		s.children = count
		if err := within("--workers", count, 1, maxChildren); err != nil {
			return err
		}
	case s.Workers != "none":
		for address := range strings.SplitSeq(s.Workers, ",") {
			address = strings.TrimPrefix(strings.TrimSpace(address), "dns:///")
			switch {
			case !strings.Contains(address, ":"):
				return fmt.Errorf("--workers %q: use auto, none, a number, or addresses such as 127.0.0.1:7070,unix:/run/worker.sock", s.Workers)
			case slices.Contains(s.addresses, address):
				return fmt.Errorf("--workers names %s twice", address)
			}
			s.addresses = append(s.addresses, address)
		}
	}
	switch {
	case s.KVMemory != 0 && !s.spawns:
		return fmt.Errorf("--kv-memory sizes child workers, and --workers %s starts none: give it to `nearkv worker`", s.Workers)
	case min(s.KVMemory, int64(s.WorkerTimeout), int64(s.WorkerSilenceTimeout), int64(s.WorkerWait)) < 0:
		return errors.New("--kv-memory, --worker-timeout, --worker-silence-timeout and --worker-wait cannot be negative")
	case s.credentials() != step.Credentials{} && len(s.addresses) == 0:
		return errors.New("--token-file and --mtls-* are for workers that you start, and --workers names none: drop them, or give addresses")
	}
	return auth.Check(s.credentials())
}

func (s *settings) credentials() step.Credentials {
	return step.Credentials{TokenFile: s.TokenFile, CertFile: s.MTLSCert, KeyFile: s.MTLSKey, CAFile: s.MTLSCA}
}

// parsePlacement runs after parseWorkers.
func (s *settings) parsePlacement() (err error) {
	var names []string
	for strategy := range step.Auto + 1 {
		names = append(names, strategy.String())
	}
	if err := oneOf("--strategy", s.Strategy, names...); err != nil {
		return err
	}
	s.strategy = step.Strategy(slices.Index(names, cmp.Or(s.Strategy, step.Auto.String())))
	gpuOnly := s.strategy == step.GPUOnly
	if isAuto(s.OffloadRatio) {
		if !gpuOnly {
			s.ratio = freePlacement
		}
	} else {
		s.ratio, err = strconv.ParseFloat(s.OffloadRatio, 64)
		if err != nil || !(s.ratio >= 0 && s.ratio <= 1) {
			return fmt.Errorf("--offload-ratio %q: use auto, or a number from 0 to 1", s.OffloadRatio)
		}
	}
	switch {
	case s.Policy != nil && (s.strategy != step.Auto || s.ratio != freePlacement):
		return errors.New("a Policy takes the place of --strategy and --offload-ratio: leave both at auto")
	case s.Policy != nil && !s.spawns && len(s.addresses) == 0:
		return fmt.Errorf("a Policy needs a worker, and --workers is %s", s.Workers)
	case s.ratio > 0 && gpuOnly:
		return fmt.Errorf("--offload-ratio %s puts KV on workers, and --strategy gpu-only never attends there: drop one of them", s.OffloadRatio)
	case s.ratio > 0 && s.strategy == step.Stream:
		return fmt.Errorf("--offload-ratio %s has workers attend, and --strategy stream attends on the device: drop one of them", s.OffloadRatio)
	case s.ratio > 0 && !s.spawns && len(s.addresses) == 0:
		return fmt.Errorf("--offload-ratio %s needs a worker, and --workers is %s", s.OffloadRatio, s.Workers)
	}
	return nil
}

// parseLatency runs after parsePlacement.
func (s *settings) parseLatency() (err error) {
	switch {
	case s.TPOTSLO == "none":
		s.tpot = step.NoTPOT
	case s.TPOTSLO == "":
	case s.strategy != step.Auto:
		return fmt.Errorf("--tpot-slo guides --strategy auto, and --strategy is %v: drop one of them", s.strategy)
	default:
		s.tpot, err = time.ParseDuration(s.TPOTSLO)
		if err != nil || s.tpot <= 0 {
			return fmt.Errorf("--tpot-slo %q: use a time such as 50ms, or none", s.TPOTSLO)
		}
	}
	return within("--delay-depth", s.DelayDepth, 1, maxDelayDepth)
}

// parseKVFormat runs after parsePlacement.
func (s *settings) parseKVFormat() (err error) {
	s.kvFormat, err = step.ParseKVFormat(s.KVCacheDType)
	if err != nil || s.kvFormat == s.kvFormat.OnDevice() {
		return err
	}
	const only = "--kv-cache-dtype %v applies only to workers, and %s: drop one of them, or use fp8"
	switch {
	case !s.spawns && len(s.addresses) == 0:
		return fmt.Errorf(only, s.kvFormat, "--workers is "+s.Workers)
	case s.strategy == step.GPUOnly:
		return fmt.Errorf(only, s.kvFormat, "--strategy gpu-only keeps KV off them")
	case s.ratio == 0:
		return fmt.Errorf(only, s.kvFormat, "--offload-ratio 0 keeps KV off them")
	}
	return nil
}
