package grammar

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"strings"
	"testing"
	"unicode/utf16"
)

// An example is a schema with instances that must be accepted, and texts that must not.
type example struct {
	Name   string
	Schema json.RawMessage
	Oracle json.RawMessage // for the validator, if it does not know the schema's dialect
	Yes    []json.RawMessage
	No     []string
}

func examples(t testing.TB) (list []example) {
	data, err := os.ReadFile("testdata/examples.json")
	if err == nil {
		err = json.Unmarshal(data, &list)
	}
	if err != nil {
		t.Fatal(err)
	}
	return list
}

func TestWalksValidate(t *testing.T) {
	list := examples(t)
	for name := range stringFormats {
		list = append(list, example{Name: name, Schema: fmt.Appendf(nil, `{"type":"string","format":%q}`, name)})
	}
	for _, e := range list {
		t.Run(e.Name, func(t *testing.T) {
			if e.Oracle == nil {
				e.Oracle = e.Schema
			}
			oracle, err := validator(string(e.Oracle))
			if err != nil {
				t.Fatal(err)
			}
			g := compile(t, testVocabulary(), mustSchema(t, string(e.Schema)))
			checkNoDeadEnds(t, g)
			if ended := checkWalks(t, g, testEnd, oracle, 1, 40); ended < 20 {
				t.Errorf("only %d walks of 40 ended", ended)
			}
		})
	}
}

var jsonLexemes = regexp.MustCompile(`"(\\.|[^"\\])*"|[,:]`)

// dumps returns the ways in which Python's json.dumps writes an instance.
func dumps(t *testing.T, instance json.RawMessage) (texts []string) {
	write := func(indent string) string {
		var out strings.Builder
		encoder := json.NewEncoder(&out)
		encoder.SetEscapeHTML(false)
		encoder.SetIndent("", indent)
		if err := encoder.Encode(instance); err != nil {
			t.Fatal(err)
		}
		return strings.TrimSpace(out.String())
	}
	spaced := jsonLexemes.ReplaceAllStringFunc(write(""), func(s string) string {
		if s[0] == '"' {
			return s
		}
		return s + " "
	})
	for _, text := range []string{write(""), spaced, write("  "), write("    "), write("\t")} {
		var escaped []byte
		for _, unit := range utf16.Encode([]rune(text)) {
			if unit < 0x7F {
				escaped = append(escaped, byte(unit))
			} else {
				escaped = fmt.Appendf(escaped, `\u%04x`, unit)
			}
		}
		texts = append(texts, text, string(escaped))
	}
	return texts
}

func TestInstancesPassUnderAnyTokenisation(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	for _, e := range examples(t) {
		t.Run(e.Name, func(t *testing.T) {
			rule := mustSchema(t, string(e.Schema))
			var cuts []string
			var outputs [][]int32
			for _, instance := range e.Yes {
				for _, text := range dumps(t, instance) {
					var ids []int32
					for longest := 1 + random.IntN(16); text != ""; {
						n := min(len(text), 1+random.IntN(longest))
						ids = append(ids, int32(256+len(cuts)))
						cuts = append(cuts, text[:n])
						text = text[n:]
					}
					outputs = append(outputs, ids)
				}
			}
			g, end := compile(t, byteVocabulary(cuts...), rule), int32(256+len(cuts))
			for _, ids := range outputs {
				m, text := g.NewMatcher([]int32{end}), ""
				for _, id := range append(ids, end) {
					if mask, err := m.Mask(); err != nil || !has(mask, id) || m.Advance(id) != nil {
						t.Fatalf("after %q, %q is not allowed (%v)", text, append(cuts, "the end")[id-256], err)
					}
					text += append(cuts, "")[id-256]
				}
			}
			for _, text := range e.No {
				if accepts(g, text) {
					t.Errorf("accepted %s", text)
				}
			}
		})
	}
}

func TestObjectSchema(t *testing.T) {
	for schema, object := range map[string]string{
		``: `{"a":1}`, `null`: `{"a":1}`, `{}`: `{"a":1}`, `true`: `{}`,
		`{"type":["object","array","null"]}`:            `{"a":[]}`,
		`{"properties":{"a":{"$ref":"#"}}}`:             `{"a":{}}`,
		`{"anyOf":[{"const":{"a":1}},{"type":"null"}]}`: `{"a":1}`,
	} {
		r, err := JSON.Object([]byte(schema))
		if err != nil {
			t.Fatal(err)
		}
		if g := compile(t, testVocabulary(), r); !accepts(g, object) || accepts(g, "null") || accepts(g, "[]") {
			t.Errorf("JSON.Object(%s) must accept %s, and only objects", schema, object)
		}
	}
	if _, err := JSON.Object([]byte(`{"type":"string"}`)); err == nil || !strings.Contains(err.Error(), `by an object`) {
		t.Errorf("a schema without objects: %v", err)
	}
}

func TestRefusals(t *testing.T) {
	cases := map[string]string{
		`{"properties":{"a/b":{"uniqueItems":true}}}`:                                                    `"uniqueItems" at #/properties/a~1b/uniqueItems`,
		`{"$ref":"#/$defs/a","$defs":{"a":{"if":{}}}}`:                                                   `"if" at #/$defs/a/if`,
		`{"items":{"format":"regex"}}`:                                                                   `"format" at #/items/format: the format "regex"`,
		`{"oneOf":[{"type":"integer"},{"type":"number"}]}`:                                               `"oneOf" at #/oneOf: branches 0 and 1`,
		`{"oneOf":[{"const":1},{"const":2},{"const":1.0}]}`:                                              `branches 0 and 2`,
		`{"type":"object","oneOf":[{"properties":{"k":{"const":1}}},{"properties":{"k":{"const":2}}}]}`:  `"oneOf"`,
		`{"required":["k"],"oneOf":[{"properties":{"k":{"const":1}}},{"properties":{"k":{"const":2}}}]}`: `"oneOf"`,
		`{"allOf":[{"multipleOf":999},{"multipleOf":998}]}`:                                              `"multipleOf" at #/allOf/1/multipleOf`,
		`{"prefixItems":[{}],"items":[{}]}`:                                                              `"items" at #/items`,
		`{"$ref":"#"}`:                                                                                   `"$ref" leads from #`,
		`{"properties":{"a":3}}`:                                                                         `#/properties/a must be an object or a boolean`,
		`{"type":"string","type":"null"}`:                                                                `#/type twice`,
		`{"const":"\ud800"}`:                                                                             `lone surrogate \ud800`,
		"{\"const\":\"\xff\"}":                                                                           `UTF-8`,
		`{} {}`:                                                                                          `not JSON`,
		``:                                                                                               `not JSON`,

		`false`:                        `unsatisfiable: no value that can be generated meets false at #`,
		`{"enum":[]}`:                  `"enum" at #`,
		`{"type":"string","enum":[1]}`: `"type", "enum" at #`,
		`{"type":"integer","minimum":0.2,"maximum":0.8}`:                                      `"minimum", "maximum" at #`,
		`{"type":"number","minimum":1e30}`:                                                    `"minimum" at #`,
		`{"type":"string","pattern":"^a{3}$","minLength":4}`:                                  `"pattern", "minLength" at #`,
		`{"type":"string","format":"date","maxLength":9}`:                                     `"format", "maxLength" at #`,
		`{"type":"array","minItems":1,"items":false}`:                                         `false at #/items`,
		`{"type":"object","required":["a"],"additionalProperties":false}`:                     `false at #/additionalProperties`,
		`{"type":"object","required":["a"],"properties":{"a":{"minLength":2,"maxLength":1}}}`: `"maxLength" at #/properties/a`,
		`{"type":"object","required":["a"],"properties":{"a":{"$ref":"#"}}}`:                  `"$ref" at #/properties/a requires itself`,
	}
	for keyword, values := range map[string][]string{
		"not": {`{"type":"null"}`}, "contains": {`{}`}, "minContains": {`1`}, "then": {`{}`}, "$dynamicRef": {`"#a"`},
		"patternProperties": {`{"a":{}}`}, "dependentRequired": {`{"a":["b"]}`}, "dependentSchemas": {`{"a":{}}`},
		"dependencies": {`{"a":["b"]}`}, "unevaluatedProperties": {`false`}, "unevaluatedItems": {`false`},
		"minProperties": {`2`}, "multipleOf": {`0.01`, `0`, `1001`}, "type": {`"text"`, `[1]`, `{}`},
		"$ref":     {`"other.json"`, `"#anchor"`, `"#/missing"`, `1`},
		"required": {`true`, `[1]`}, "properties": {`[]`}, "anyOf": {`{}`}, "enum": {`1`}, "const": {`1e999`, `[1e-99999999]`},
		"minimum": {`"1"`, `1e400`}, "maxLength": {`-1`, `1.5`}, "minItems": {`1e10`}, "format": {`1`, `"ends_with"`},
		"pattern": {
			`1`, `"("`, `"["`, `"a(?=b)"`, `"(?<!a)b"`, `"^(?!a)b|c"`, `"^(?!a)*"`, `"(a)\\1"`, `"\\bword"`, `"(?i)a"`,
			`"a{,3}"`, `"a{01}"`, `"[[:alpha:]]"`, `"[^]"`, `"\\ud83d"`, `"\\Qa"`, `"a{1001}"`,
		},
	} {
		for _, value := range values {
			cases[fmt.Sprintf(`{%q:%s}`, keyword, value)] = fmt.Sprintf(`keyword %q at #/%[1]s:`, keyword)
		}
	}
	for schema, want := range cases {
		if _, err := Schema([]byte(schema)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("Schema(%s) = %v, want an error with %s", schema, err, want)
		}
	}
}
