package results

import (
	"cmp"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/nearkv/nearkv/bench/load"
	"github.com/nearkv/nearkv/internal/version"
)

// New returns a file without points, stamped with the time, this program's commit and its command line.
func New(kind, source string) *File {
	f := &File{
		FormatVersion: FormatVersion, Kind: kind, Source: source, Date: time.Now().UTC().Format(time.RFC3339),
		Command: Redact(append([]string{"nearkv"}, os.Args[1:]...)), Points: []Point{}, Notes: []string{},
	}
	build := version.Current()
	f.Commit, f.Modified = build.Commit, build.Modified != nil && *build.Modified
	return f
}

const redacted = "REDACTED"

var (
	// The flags of a server may be abbreviated.
	secretFlag = regexp.MustCompile(`(?i)^--(([a-z0-9]+[-_])*(key|token|secret|password)|api[-_]ke?|hf[-_]t[oke]*)$`)
	urlLogin   = regexp.MustCompile(`://[^/\s]*@`)
)

// Redact returns args without the values of flags such as --api-key, or the logins in URLs.
func Redact(args []string) []string {
	clean := slices.Clone(args)
	for i, arg := range args {
		// A flag may take several values, up to the next flag.
		follows := i > 0 && (secretFlag.MatchString(args[i-1]) || clean[i-1] == redacted && !strings.HasPrefix(arg, "-"))
		if name, _, joined := strings.Cut(arg, "="); follows {
			clean[i] = redacted
		} else if joined && secretFlag.MatchString(name) {
			clean[i] = name + "=" + redacted
		} else {
			clean[i] = urlLogin.ReplaceAllString(arg, "://"+redacted+"@")
		}
	}
	return clean
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// Shell quotes a command so that it can be pasted.
func Shell(args []string) string {
	words := slices.Clone(args)
	for i, word := range words {
		if !plainWord.MatchString(word) {
			words[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(words, " ")
}

// NewLatency returns nil for a distribution without samples, which is nil.
func NewLatency(d *load.Distribution) *Latency {
	if d == nil {
		return nil
	}
	return &Latency{Mean: d.Mean, P50: d.P50, P95: d.P95, P99: d.P99}
}

// HardwareOf reads a device's name as an engine gives it.
func HardwareOf(name string) Hardware {
	card, ok := strings.CutPrefix(name, "cuda (")
	if !ok {
		return Hardware{Device: name}
	}
	card, _, _ = strings.Cut(card, ", sm_")
	return Hardware{Device: card, Backend: name, GPU: !strings.Contains(name, "stand-in")}
}

// Record takes the figures and warnings of a load that ran.
func (p *Point) Record(r *load.Result) {
	p.Seconds, p.Completed, p.Failed, p.OutputThroughput = r.DurationSeconds, r.Completed, r.Failed, r.OutputThroughput
	p.InputTokens, p.OutputTokens, p.CachedTokens = r.InputTokens, r.OutputTokens, r.CachedTokens
	p.TTFT, p.TPOT, p.ITL, p.E2EL = NewLatency(r.TTFT), NewLatency(r.TPOT), NewLatency(r.ITL), NewLatency(r.E2EL)
	p.Warnings, p.Drafts = r.Warnings, r.Drafts
	server := r.Server
	if server == nil {
		return
	}
	whole := func(x *float64) int { return int(*cmp.Or(x, new(0.0))) }
	p.DeviceCapacityTokens, p.WorkerKVTokens = whole(server.KVTokens), whole(server.WorkerKVTokens)
	p.SparseTokens = server.SparseTokens
	p.RatioReached, p.Time = server.OffloadRatio, server.Time
	if server.GPU != nil {
		p.PowerWatts = server.GPU.MeanPowerWatts
	}
}

// Weights words a model's format, as in "float16 (weights Q4_K 68% + Q6_K 32%)".
func Weights(dtype, quantization string) string {
	if quantization == "" {
		return dtype
	}
	return dtype + " (weights " + quantization + ")"
}
