package grammar

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"unicode"
)

// The tags around an argument in Qwen's XML, as in "<parameter=city>\nParis\n</parameter>\n".
const (
	ParameterOpen  = "<parameter="
	ParameterClose = "</parameter>"

	afterName, afterValue = ">\n", "\n" + ParameterClose + "\n"
)

// Parameters is Notation.Object for Qwen's XML. A string has no quotes, and any other value is JSON.
// It leaves out the strings that hold ParameterClose, and those that Argument could take for another type.
func Parameters(schema []byte) (Rule, error) {
	if text := string(bytes.TrimSpace(schema)); text == "" || text == "null" {
		return AnyParameters(), nil
	}
	return compileParameters(schema, exact)
}

// LooseParameters is Notation.LooseObject for Qwen's XML.
func LooseParameters(schema []byte) Rule {
	r, err := compileParameters(schema, loose)
	if err != nil {
		return AnyParameters()
	}
	return r
}

// AnyParameters is AnyObject for Qwen's XML. A value is any text, since only a schema could say what it means.
func AnyParameters() Rule { return anyParameters() }

var anyParameters = sync.OnceValue(func() Rule {
	r, err := compileParameters([]byte(`{"additionalProperties": {"type": "string"}}`), exact)
	if err != nil {
		panic(err)
	}
	return r
})

// A tagger respells the properties of the outermost object.
type tagger struct {
	*compiler
	arguments Arguments
	unclosed  dfa // the texts without ParameterClose
	respelled map[respelling]*value
	roots     []*value

	// These are set once every root is known.
	program    *program
	procedures [][]int32 // [root]
}

type respelling struct {
	of *value
	as Argument
}

func compileParameters(text []byte, strictness strictness) (Rule, error) {
	c, root, err := analyse(text, typeObject, strictness)
	if err != nil {
		return Rule{}, err
	}
	t := &tagger{compiler: c, arguments: Arguments{c.subschemas[0].at}, respelled: map[respelling]*value{}}
	t.unclosed = without(&c.budget, ParameterClose, "")
	objects := slices.DeleteFunc(slices.Clone(root.shapes), func(s *shape) bool { return !s.possible })
	var rules []Rule
	for _, s := range objects {
		r, err := t.object(s, len(objects) == 1)
		if err != nil {
			return Rule{}, err
		}
		rules = append(rules, r)
	}
	t.program, t.procedures, err = emit(&c.budget, JSON, t.roots...)
	if err != nil {
		return Rule{}, err
	}
	either := Choice(rules...)
	if either.empty() {
		return Rule{}, errors.New("a required property has a name or only values that XML cannot hold")
	}
	// The linker needs only the program, so the rule does not keep the rest.
	*t = tagger{program: t.program, procedures: t.procedures}
	digest := sha256.Sum256(text)
	return newRule(fmt.Sprint("parameters", strictness), string(digest[:]), nil, either.emit), nil
}

// object has undeclared properties only if it is alone, since another object may declare them with other types.
func (t *tagger) object(s *shape, alone bool) (Rule, error) {
	var members []Rule
	var required int32
	for _, p := range s.properties {
		var member Rule
		if p.blocker() == nil && p.name != "" && !strings.ContainsAny(p.name, "<>\n") {
			t.budget.spend(maxTypeWalk)
			member = Sequence(Literal(ParameterOpen+p.name+afterName), t.value(p.value, t.arguments.Named(p.name)))
		}
		if p.required {
			required++
		} else {
			member = Optional(member)
		}
		if t.budget.spent() {
			return Rule{}, errTooComplex
		}
		members = append(members, member)
	}
	if t.strictness == exact && (s.count.min > required || int(s.count.max) < len(s.properties)) {
		return Rule{}, errors.New("minProperties and maxProperties cannot be enforced on the arguments themselves in XML: leave them out")
	}
	if s.open() && alone && s.count.max == unbounded {
		names := unquoted(&t.budget, s.restNames, plainNames(&t.budget), afterName)
		members = append(members, Repeat(Sequence(Literal(ParameterOpen), t.call(names), t.value(s.rest, t.arguments.undeclared()))))
	}
	return Sequence(members...), nil
}

// value matches what follows a parameter's name.
func (t *tagger) value(v *value, as Argument) Rule {
	key := respelling{v, as}
	if t.respelled[key] == nil {
		var reserved []string
		for _, word := range bareWords {
			if as.types&word.kind != 0 {
				reserved = append(reserved, word.text)
			}
		}
		allowed := t.unclosed
		if as.openers() != "" {
			allowed = without(&t.budget, ParameterClose, as.openers())
		}
		t.respelled[key] = unquoted(&t.budget, v, intersect(&t.budget, allowed, complement(&t.budget, words(&t.budget, reserved))), afterValue)
	}
	others := &value{shapes: slices.DeleteFunc(slices.Clone(v.shapes), func(s *shape) bool { return s.kind == typeString })}
	return Choice(t.call(t.respelled[key]), Sequence(t.call(others), Literal(afterValue)))
}

// unquoted returns those of v's strings that are allowed, each followed by a closer.
func unquoted(b *budget, v *value, allowed dfa, closer string) *value {
	kept := &value{}
	for _, s := range v.shapes {
		if s.kind != typeString || !s.possible {
			continue
		}
		texts := intersect(b, s.texts, allowed)
		possible := texts != nil && texts[0].needs <= s.count.max
		kept.shapes = append(kept.shapes, &shape{kind: typeString, count: s.count, texts: texts, possible: possible, closer: closer})
	}
	return kept
}

// call matches v. Its digest says nothing of v, so it is only for the inside of a rule with a digest of its own.
func (t *tagger) call(v *value) Rule {
	if !slices.ContainsFunc(v.shapes, func(s *shape) bool { return s.possible }) {
		return Rule{}
	}
	root := len(t.roots)
	t.roots = append(t.roots, v)
	return Rule{emit: func(l *linker, next int32) int32 { return l.callAny(t.program, t.procedures[root], next) }}
}

// plainNames accepts any text that can be a tag's name.
func plainNames(b *budget) dfa {
	return explore(b, false, func(started bool, to func(lo, hi rune, next bool)) bool {
		to(' ', '<'-1, true)
		to('>'+1, unicode.MaxRune, true)
		return started
	})
}
