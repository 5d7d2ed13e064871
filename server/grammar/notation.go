package grammar

import (
	"bytes"
	"slices"
	"strings"
	"unicode"
)

// A Notation is a way to write a call's arguments that has the structure of JSON.
type Notation uint8

const (
	JSON   Notation = iota // {"a": "x", "b": [{"c": 1}]}
	Gemma                  // {a:"x",b:[{c:1}]}, with names in order, and GemmaQuote around a string that has no escapes
	Python                 // (a="x", b=[{"c": 1}])
)

// GemmaQuote stands for Gemma 4's token <|"|>. No text has this byte.
const GemmaQuote = "\xf8"

// Object is Schema for the instances that are objects, in a notation. With no schema, or null, it matches any object.
func (n Notation) Object(schema []byte) (Rule, error) {
	if text := string(bytes.TrimSpace(schema)); text == "" || text == "null" {
		return n.AnyObject(), nil
	}
	return compileSchema(schema, typeObject, exact, n)
}

// LooseObject is Object for a schema that only guides. It passes over each keyword that it cannot
// enforce, and reads oneOf as anyOf. If the rest is still beyond the limits, or unsatisfiable, it matches any object.
func (n Notation) LooseObject(schema []byte) Rule {
	r, err := compileSchema(schema, typeObject, loose, n)
	if err != nil {
		return n.AnyObject()
	}
	return r
}

// AnyObject matches any object in a notation.
func (n Notation) AnyObject() Rule { return anyObjects()[n] }

// asKeywords returns root with its objects as a call's keyword arguments. Those within it stay as they are.
func asKeywords(root *value) *value {
	outermost := &value{possible: root.possible}
	for _, s := range root.shapes {
		copied := *s
		copied.keywords = true
		outermost.shapes = append(outermost.shapes, &copied)
	}
	return outermost
}

// ordered returns an object's properties in the order in which the model writes them. Gemma's template sorts them.
func (e *emitter) ordered(s *shape) []property {
	if e.notation != Gemma {
		return s.properties
	}
	return slices.SortedStableFunc(slices.Values(s.properties), func(a, b property) int {
		return strings.Compare(strings.ToLower(a.name), strings.ToLower(b.name))
	})
}

// key matches the name of a declared property, and the sign after it.
func (e *emitter) key(s *shape, name string, next int32) int32 {
	switch {
	case e.hasBareNames(s) && e.bareNames().matches(name):
		return e.literal(name+s.sign(), next)
	case e.notation == Gemma:
		return e.literal(GemmaQuote+name+GemmaQuote+s.sign(), next)
	}
	return e.name(name, e.literal(s.sign(), next))
}

// otherKey is key for any undeclared property.
func (e *emitter) otherKey(s *shape, next int32) int32 {
	quoted := e.value(s.restNames, e.literal(s.sign(), next))
	if !e.hasBareNames(s) {
		return quoted
	}
	bare := unquoted(e.budget, s.restNames, e.bareNames(), s.sign())
	if !slices.ContainsFunc(bare.shapes, func(s *shape) bool { return s.possible }) {
		return quoted
	}
	return e.fork(e.value(bare, next), quoted)
}

func (e *emitter) hasBareNames(s *shape) bool { return e.notation == Gemma || s.keywords }

// sign returns what parts a name from its value.
func (s *shape) sign() string {
	if s.keywords {
		return "="
	}
	return ":"
}

// bareNames accepts the names that need no quotes: they have no sign, comma, bracket or quote, and spaces only within them.
func (e *emitter) bareNames() dfa {
	type state struct{ begun, whole bool }
	if e.bare == nil {
		e.bare = explore(e.budget, state{}, func(s state, to func(lo, hi rune, next state)) bool {
			if s.begun {
				to(' ', ' ', state{begun: true})
			}
			from := '!'
			for _, r := range `"'(),:=[]{}` {
				to(from, r-1, state{true, true})
				from = r + 1
			}
			to(from, unicode.MaxRune, state{true, true})
			return s.whole
		})
	}
	return e.bare
}
