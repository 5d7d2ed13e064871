package vllm

import (
	"encoding/json"
	"strconv"
	"strings"
)

const speculationFlag = "speculative-config"

// mergeSpeculation makes one --speculative-config of that flag and those that stand for its keys.
// As in vLLM, a key may have dashes for underscores, and may be given only one way.
func (r *reader) mergeSpeculation(options []option) (others []option) {
	var keys []option
	whole := option{r.spellings["--"+speculationFlag].flag, "--" + speculationFlag, []string{"{}"}}
	var given bool
	for _, o := range options {
		switch {
		case o.treatment != merge && o.name != speculationFlag:
			others = append(others, o)
		case o.treatment != merge:
			whole, given = o, true
		case o.values[0] != "None":
			keys = append(keys, o)
		}
	}
	if !given && keys == nil {
		return others
	}
	if whole.values[0] == "None" { // vLLM then speculates only if a key is given, so this is not nearkv's default
		whole.values = []string{"{}"}
		if keys == nil {
			whole.values[0] = "none"
		}
	}
	var written map[string]json.RawMessage
	if json.Unmarshal([]byte(whole.values[0]), &written) != nil || written == nil { // a word such as none, or a mistake that the engine names
		for _, o := range keys {
			r.fail("%s sets a key of %s, which is %q and not a JSON object: drop one of them", o.label, whole.label, whole.values[0])
		}
		return append(others, whole)
	}
	object := map[string]any{}
	for key, value := range written {
		name := strings.ReplaceAll(key, "-", "_")
		if _, twice := written[name]; twice && name != key {
			r.fail("%s has both %s and %s: drop one of them", whole.label, key, name)
		}
		object[name] = value
	}
	for _, o := range keys {
		key := speculationKeys[o.name]
		if _, twice := object[key]; twice {
			r.fail("%s sets the key %s of %s, which has been given another way too: drop one of them", o.label, key, whole.label)
		}
		object[key] = r.keyValue(o, key)
	}
	text, _ := json.Marshal(object) // it has only strings, numbers and valid JSON
	whole.values = []string{string(text)}
	return append(others, whole)
}

func (r *reader) keyValue(o option, key string) any {
	if key == "method" || key == "model" {
		return o.values[0]
	}
	count, err := strconv.Atoi(o.values[0])
	if err != nil {
		r.fail("%s %q is not a whole number", o.label, o.values[0])
	}
	return count
}
