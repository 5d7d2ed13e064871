package grammar

import (
	"fmt"
	"math/big"
	"sync"
)

// Schema matches instances of a JSON Schema, with no whitespace around them.
// References resolve within the schema. An error names the keyword at fault
// and its JSON pointer.
func Schema(schema []byte) (Rule, error) { return compileSchema(schema, anyType, exact, JSON) }

// A strictness says what becomes of a keyword that cannot be enforced.
type strictness uint8

const (
	exact strictness = iota // it is refused
	loose                   // it is passed over
)

// AnyObject matches any JSON object.
func AnyObject() Rule { return JSON.AnyObject() }

var anyObjects = sync.OnceValue(func() (rules [Python + 1]Rule) {
	for n := range rules {
		var err error
		rules[n], err = compileSchema([]byte("{}"), typeObject, exact, Notation(n))
		if err != nil {
			panic(err)
		}
	}
	return rules
})

// A subschema is the keywords of one schema object, or stands for a constant.
type subschema struct {
	id      int
	at      *element
	asserts bool // it has keywords of its own, beside those that apply other subschemas

	all    []*subschema // $ref and allOf
	unions []union      // anyOf, oneOf, enum and const

	types   types
	implied types      // the types that its keywords speak of
	scalars *scalarSet // if set, the only values

	length    span
	languages []*language // pattern and format

	least, most *big.Rat // inclusive
	multiple    int64

	itemCount span
	prefix    []*subschema
	items     *subschema

	propertyCount span
	names         []string // of properties, in order
	properties    map[string]*subschema
	required      []string
	discriminator []string // of oneOf: always generated, though one with a default is not required
	additional    *subschema
	propertyNames *subschema
}

type union struct {
	keyword  *element
	branches []*subschema
}

// A compiler turns one schema into a program. It reads the subschemas that can
// be reached (keywords.go), multiplies out their unions (expand.go), merges
// what applies to each value into shapes (shape.go), finds which of those have
// an instance (satisfy.go) and writes a procedure for each (emit.go).
type compiler struct {
	strictness strictness
	budget     budget
	subschemas []*subschema
	byElement  map[*element]*subschema
	unread     []*subschema
	languages  map[string]*language
	expansions map[*subschema][]conjunction // nil while one is being made
	depth      int                          // of expansions that are being made
	values     []*value
	byParts    map[string]*value
	shapes     map[string]*shape
}

func compileSchema(text []byte, allowed types, strictness strictness, n Notation) (Rule, error) {
	c, root, err := analyse(text, allowed, strictness)
	if err != nil {
		return Rule{}, err
	}
	if n == Python {
		root = asKeywords(root)
	}
	p, procedures, err := emit(&c.budget, n, root)
	if err != nil {
		return Rule{}, err
	}
	return procedureRule(fmt.Sprint("schema", allowed, strictness, n), string(text), p, procedures[0]), nil
}

// analyse runs every stage but the last, and returns the schema's value.
func analyse(text []byte, allowed types, strictness strictness) (*compiler, *value, error) {
	document, err := parseDocument(text)
	if err != nil {
		return nil, nil, err
	}
	c := &compiler{
		strictness: strictness,
		budget:     budget{maxCompileSteps},
		byElement:  map[*element]*subschema{},
		languages:  map[string]*language{},
		expansions: map[*subschema][]conjunction{},
		byParts:    map[string]*value{},
		shapes:     map[string]*shape{},
	}
	top := c.newSubschema(document)
	top.types, top.asserts = allowed, allowed != anyType
	root := c.value(conjunction{top, c.subschema(document)})
	for _, stage := range []func() error{c.readAll, c.checkUnions, c.shapeAll, func() error { return c.satisfy(root, allowed) }} {
		if err := stage(); err != nil {
			return nil, nil, err
		}
		if c.budget.spent() {
			return nil, nil, errTooComplex
		}
	}
	return c, root, nil
}

func (c *compiler) newSubschema(at *element) *subschema {
	c.budget.spend(64)
	s := &subschema{id: len(c.subschemas), at: at, types: anyType, length: anyCount, itemCount: anyCount, propertyCount: anyCount}
	c.subschemas = append(c.subschemas, s)
	return s
}

// subschema returns the subschema at e, which readAll will fill in.
func (c *compiler) subschema(e *element) *subschema {
	s := c.byElement[e]
	if s == nil {
		s = c.newSubschema(e)
		c.byElement[e] = s
		c.unread = append(c.unread, s)
	}
	return s
}
