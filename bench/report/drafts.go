package report

import (
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/bench/results"
)

// drafted says that drafts were accepted in some of a row's runs.
func (r *row) drafted() bool {
	return slices.ContainsFunc(r.runs, func(one run) bool { return one.Drafts != nil && one.Accepted > 0 })
}

// speculation names the drafts behind a group's figures, if there were any.
func (g *group) speculation() string {
	if g.AssumedAcceptance != nil {
		return fmt.Sprintf("speculation, at an assumed acceptance rate of %v", *g.AssumedAcceptance)
	}
	return when(slices.ContainsFunc(g.rows, (*row).drafted), "with speculation")
}

// draftLength words the tokens that a row had from each draft that it verified.
func (r *row) draftLength() string {
	if !r.drafted() {
		return ""
	}
	return number(r.over(func(one run) *float64 {
		if one.Drafts == nil {
			return nil
		}
		return &one.Drafts.Length
	}).median) + " tokens a draft"
}

// speculationFlag returns a row's --speculative-config, unless the default is the same.
func (r *row) speculationFlag() string {
	config := r.runs[0].SpeculativeConfig
	if config == "" || config == auto || config == "none" && (r.Strategy != auto || r.fixedRatio()) {
		return ""
	}
	return results.Shell([]string{"--speculative-config", config})
}
