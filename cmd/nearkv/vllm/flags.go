package vllm

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/pflag"
)

// arity is how many values a flag takes.
type arity int

const (
	none arity = iota // a switch, whose value is true or false
	one
	several
)

// treatment is what becomes of a flag.
type treatment int

const (
	pass   treatment = iota // to the command
	accept                  // with no effect
	refuse
	split // into the keys of its JSON object
	merge // into --speculative-config, as one of its keys
)

type flag struct {
	name      string
	arity     arity
	treatment treatment
	reason    string
	harmless  []string // the values that are not refused
}

// spelling is a way to write a flag. A negative one, such as --no-X, turns a switch off.
type spelling struct {
	*flag
	negative bool
}

// spellings has every flag by the ways to write it, dashes included.
type spellings map[string]spelling

func newSpellings(own *pflag.FlagSet) spellings {
	flags := slices.Concat(parseGroups(accepted, accept), parseGroups(refused, refuse))
	for _, name := range keyedFlags {
		flags = append(flags, &flag{name: name, arity: one, treatment: split})
	}
	for name := range speculationKeys {
		flags = append(flags, &flag{name: name, arity: one, treatment: merge})
	}
	own.VisitAll(func(f *pflag.Flag) {
		passed := &flag{name: f.Name, arity: one}
		if f.NoOptDefVal != "" {
			passed.arity = none
		} else if _, isList := f.Value.(pflag.SliceValue); isList {
			passed.arity = several
		}
		flags = append(flags, passed)
	})

	s := spellings{}
	for _, f := range flags {
		if f.arity == none && !strings.HasPrefix(f.name, "no-") {
			s["--no-"+f.name] = spelling{f, true}
			if rest, ok := strings.CutPrefix(f.name, "enable-"); ok {
				s["--disable-"+rest], s["--no-disable-"+rest] = spelling{f, true}, spelling{f, false}
			} else if rest, ok := strings.CutPrefix(f.name, "disable-"); ok {
				s["--enable-"+rest], s["--no-enable-"+rest] = spelling{f, true}, spelling{f, false}
			}
		}
	}
	for _, f := range flags {
		s["--"+f.name] = spelling{f, false}
	}
	for alias, name := range aliases {
		if target, defined := s["--"+name]; defined {
			s[alias] = target
		}
	}
	return s
}

func parseGroups(groups []group, t treatment) (flags []*flag) {
	for _, g := range groups {
		for entry := range strings.FieldsSeq(g.flags) {
			name, values, hasValue := strings.Cut(entry, "=")
			f := &flag{name: name, arity: one, treatment: t, reason: g.reason}
			switch {
			case entry == "/":
				continue
			case values == "...":
				f.arity = several
			case values != "":
				f.harmless = strings.Split(values, "|")
			case !hasValue:
				positive, negative := strings.CutPrefix(name, "no-")
				f.name, f.arity, f.harmless = positive, none, []string{fmt.Sprint(negative)}
			}
			flags = append(flags, f)
		}
	}
	return flags
}

// find takes underscores for dashes and, as argparse does, the start of a name if only one flag has it.
func (s spellings) find(typed string) (spelling, error) {
	name := strings.ReplaceAll(typed, "_", "-")
	if found, ok := s[name]; ok {
		return found, nil
	}
	var matches []string
	for candidate := range s {
		if strings.HasPrefix(name, "--") && strings.HasPrefix(candidate, name) && !strings.Contains(candidate, ".") {
			matches = append(matches, candidate)
		}
	}
	slices.Sort(matches)
	switch len(matches) {
	case 0:
		return spelling{}, fmt.Errorf("unknown flag: %s", typed)
	case 1:
		return s[matches[0]], nil
	}
	return spelling{}, fmt.Errorf("%s is the start of several flags, such as %s and %s: write it in full", typed, matches[0], matches[1])
}
