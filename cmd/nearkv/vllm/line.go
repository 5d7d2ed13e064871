package vllm

import (
	"cmp"
	"errors"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/pflag"
)

// Line is what a command line asks for.
type Line struct {
	Help     bool
	Model    string
	Settings []Setting // of the command's own flags, in order
	NoEffect []Note    // of the flags that were accepted
}

// Setting is a value that was given to one of the command's own flags.
type Setting struct{ Name, Value string }

// Note says why some flags have no effect.
type Note struct {
	Flags  []string
	Reason string
}

// Parse reads args, and the file of any --config, and sets the command's own flags, which include
// --model, --config and --help. The command line wins over the file. The error has a line for each mistake,
// and whatever was right is set even so.
func Parse(args []string, own *pflag.FlagSet) (Line, error) {
	r := &reader{spellings: newSpellings(own)}
	options, words := r.readArgs(args)
	if lastValue(options, "help") != "" {
		return Line{Help: true}, nil
	}
	for _, word := range words {
		options = r.add(options, r.spellings["--model"], "MODEL", []string{word})
	}
	if models := slices.Compact(valuesOf(options, "model")); len(models) > 1 {
		r.fail("`nearkv serve` takes one MODEL, and got %q", models)
	}
	if len(valuesOf(options, "config")) > 1 {
		r.fail("--config is given twice: join the files")
	}
	options = lastUses(options)
	for _, path := range valuesOf(options, "config") {
		fromFile := slices.DeleteFunc(r.readConfig(path), func(o option) bool { return valuesOf(options, o.name) != nil })
		options = append(lastUses(fromFile), options...)
	}
	options = r.mergeSpeculation(r.splitKeys(options))

	line := Line{Model: lastValue(options, "model")}
	given := strings.NewReplacer("MODEL", line.Model, "REVISION", cmp.Or(lastValue(options, "revision"), "main"))
	var refusals []Note
	for _, o := range options {
		switch o.treatment {
		case pass:
			line.Settings = append(line.Settings, r.set(own, o)...)
		case accept:
			line.NoEffect = addNote(line.NoEffect, o.label, o.reason)
		default:
			if !o.isHarmless(given) {
				refusals = addNote(refusals, o.describe(), o.reason)
			}
		}
	}
	for _, refusal := range refusals {
		r.fail("%s: %s", strings.Join(refusal.Flags, ", "), refusal.Reason)
	}
	return line, errors.Join(r.errs...)
}

func valuesOf(options []option, name string) (values []string) {
	for _, o := range options {
		if o.name == name {
			values = append(values, o.values...)
		}
	}
	return values
}

func lastValue(options []option, name string) string {
	if values := valuesOf(options, name); values != nil {
		return values[len(values)-1]
	}
	return ""
}

// lastUses drops the options that a later one replaces. A flag that takes several values adds them up.
func lastUses(options []option) (kept []option) {
	for i, o := range options {
		if o.arity == several || valuesOf(options[i+1:], o.name) == nil {
			kept = append(kept, o)
		}
	}
	return kept
}

// set gives an option's values to the command's flag, and returns those that it took.
func (r *reader) set(own *pflag.FlagSet, o option) (settings []Setting) {
	if o.name == "model" || o.name == "config" {
		return nil
	}
	for _, value := range o.values {
		if o.arity == one && value == "None" || slices.Contains(defaults[o.name], value) {
			continue
		}
		if err := own.Set(o.name, value); err != nil {
			r.fail("%s %q: %w", o.label, value, cmp.Or(errors.Unwrap(err), err))
			continue
		}
		settings = append(settings, Setting{o.name, value})
	}
	return settings
}

// isHarmless reports whether a flag that may be refused asks only for what nearkv does.
func (o option) isHarmless(given *strings.Replacer) bool {
	allowed := []string{"", "None", "{}", "[]"}
	for _, value := range o.harmless {
		allowed = append(allowed, plain(given.Replace(value)))
	}
	return !slices.ContainsFunc(o.values, func(value string) bool { return !slices.Contains(allowed, plain(value)) })
}

// plain gives one form to values that differ only in spaces, or in how a number is written.
func plain(value string) string {
	if number, err := strconv.ParseFloat(value, 64); err == nil {
		return strconv.FormatFloat(number, 'g', -1, 64)
	}
	return strings.Join(strings.Fields(value), "")
}

// describe shows the value too, if another would have been accepted.
func (o option) describe() string {
	if o.arity == one && o.harmless != nil {
		return o.label + " " + o.values[0]
	}
	return o.label
}

func addNote(notes []Note, label, reason string) []Note {
	i := slices.IndexFunc(notes, func(n Note) bool { return n.Reason == reason })
	if i < 0 {
		return append(notes, Note{[]string{label}, reason})
	}
	notes[i].Flags = append(notes[i].Flags, label)
	return notes
}
