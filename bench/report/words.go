package report

import (
	"fmt"
	"math"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/nearkv/nearkv/internal/step"
)

// number gives three significant digits, or all of a larger whole part.
func number(x float64) string {
	if x == 0 || math.Abs(x) >= 99.95 {
		return humanize.Commaf(math.Round(x))
	}
	return fmt.Sprintf("%.*f", 2-int(math.Floor(math.Log10(math.Abs(x)))), x)
}

// money gives cents, and more only where three digits need them.
func money(x float64) string {
	if cents := fmt.Sprintf("%.2f", x); x >= 1 || number(x) == cents+"0" {
		return "$" + cents
	}
	return "$" + number(x)
}

func whole(n int) string       { return humanize.Comma(int64(n)) }
func factor(x float64) string  { return fmt.Sprintf("%.2fx", x) }
func percent(x float64) string { return fmt.Sprintf("%.0f%%", 100*x) }

func count(n int, noun string) string { return english.Plural(n, noun, noun+"s") }

// join leaves out the empty parts.
func join(separator string, parts ...string) string {
	return strings.Join(slices.DeleteFunc(slices.Clone(parts), func(part string) bool { return part == "" }), separator)
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

// printable replaces what XML cannot hold, or a terminal would obey.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsSpace(r) {
			return ' '
		} else if !unicode.IsPrint(r) {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}

// shortPath keeps a file's name and its folder's.
func shortPath(path string) string {
	return filepath.Join(filepath.Base(filepath.Dir(path)), filepath.Base(path))
}

// figure is a spread as a table shows it.
type figure struct{ Median, Range string }

func (s spread) show(format func(float64) string) figure {
	if !s.known() {
		return figure{}
	}
	low, high := format(s.low), format(s.high)
	return figure{format(s.median), when(low != high, low+" to "+high)}
}

func (f figure) String() string { return f.Median + when(f.Range != "", " ("+f.Range+")") }

// heading names the hardware and the model.
func (s *system) heading() string { return join(", ", s.Model, s.label) }

// sparseTokens returns the sparse attention that some of the runs used, or 0.
func sparseTokens(runs []run) (tokens int) {
	for _, r := range runs {
		tokens = max(tokens, r.SparseTokens)
	}
	return tokens
}

// poolName gives the pool that gpu-only really had, where that is known.
func (g *group) poolName() string {
	tokens := g.pool
	if g.base != nil {
		for _, one := range g.base.runs {
			if one.DeviceCapacityTokens > 0 {
				tokens = one.DeviceCapacityTokens
			}
		}
	}
	if tokens == 0 {
		return when(g.Kind != kindServe, "default KV pool")
	}
	return "KV pool " + whole(tokens) + " tokens"
}

// conditions is all that a group's rows share, beside their system.
func (g *group) conditions() string {
	return join("; ", g.load, g.poolName(), when(g.threads > 0, "beside "+count(g.threads, "thread")), g.speculation(), step.DescribeSparse(sparseTokens(g.runs)))
}

// family is a strategy at any ratio and number of workers.
func (r *row) family() string {
	return r.Strategy + when(r.Strategy == "delayed" && r.DelayDepth > 1, fmt.Sprintf(" at depth %d", r.DelayDepth))
}

func (r *row) fixedRatio() bool {
	return r.Strategy != gpuOnly && r.OffloadRatio != auto && r.OffloadRatio != ""
}

// name tells a row from the others in its group.
func (r *row) name() string {
	details := join(", ", when(r.fixedRatio(), "ratio "+r.OffloadRatio), when(r.Workers > 0, count(r.Workers, "worker")), r.draftLength(),
		when(sparseTokens(r.runs) > 0, fmt.Sprint("sparse ", sparseTokens(r.runs))))
	return r.family() + when(details != "", " ("+details+")")
}

// flags are those of `nearkv serve` that give a row's setting.
func (r *row) flags() string {
	if r.group.Kind == kindServe {
		return ""
	}
	return join(" ", "--strategy "+r.Strategy, when(r.fixedRatio(), "--offload-ratio "+r.OffloadRatio),
		when(r.Workers > 0, fmt.Sprint("--workers ", r.Workers)), when(r.family() != r.Strategy, fmt.Sprint("--delay-depth ", r.DelayDepth)), r.speculationFlag(),
		when(sparseTokens(r.runs) > 0, fmt.Sprint("--sparse-attention-tokens ", sparseTokens(r.runs))))
}

func (s *system) host() string {
	h := s.Hardware
	return join(" of ", when(h.HostCores > 0, count(h.HostCores, "host core")), when(!strings.Contains(h.Device, h.HostCPU), h.HostCPU))
}
