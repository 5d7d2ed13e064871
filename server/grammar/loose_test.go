package grammar

import "testing"

// Each schema is one that JSON.Object refuses. What its loose rule generates must fit the part that can be enforced.
func TestLooseSchemasKeepWhatCanBeEnforced(t *testing.T) {
	property := func(schema string) string { return `{"properties": {"a": ` + schema + `}, "required": ["a"]}` }
	tokens := make([][]byte, 256)
	for b := range tokens {
		tokens[b] = []byte{byte(b)}
	}
	vocabulary := NewVocabulary(tokens, len(tokens)+1)
	for schema, kept := range map[string]string{
		property(`{"items": {"type": "null"}, "uniqueItems": true}`):                                        property(`{"type": "array", "items": {"type": "null"}}`),
		property(`{"type": "string", "format": "color", "maxLength": 2}`):                                   property(`{"type": "string", "maxLength": 2}`),
		property(`{"pattern": "(a)\\1", "maxLength": 2}`):                                                   property(`{"type": "string", "maxLength": 2}`),
		property(`{"type": "number", "multipleOf": 0.01, "minimum": 0}`):                                    property(`{"type": "number", "minimum": 0}`),
		property(`{"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]}`):                                         property(`{"enum": [1, 2, 3]}`),
		property(`{"type": "boolean", "required": true, "$ref": "b.json"}`):                                 property(`{"type": "boolean"}`),
		`{"properties": {"a": {"const": 1}}, "minProperties": 2}`:                                           property(`{"const": 1}`),
		`{"patternProperties": {"^a": {"type": "null"}}, "additionalProperties": false, "required": ["a"]}`: property(`true`),
		`{"type": "string"}`: `{"type": "object"}`,
	} {
		if _, err := JSON.Object([]byte(schema)); err == nil {
			t.Errorf("%s is not refused", schema)
		}
		g, err := vocabulary.Compile(JSON.LooseObject([]byte(schema)))
		if err != nil {
			t.Fatal(err)
		}
		oracle, err := validator(kept)
		if err != nil {
			t.Fatal(err)
		}
		checkNoDeadEnds(t, g)
		if checkWalks(t, g, int32(len(tokens)), oracle, 1, 20) == 0 {
			t.Errorf("%s: no output ended", schema)
		}
	}
}
