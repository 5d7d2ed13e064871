package tokenizer

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nearkv/nearkv/internal/step"
)

// settings is what the files beside tokenizer.json say about the tokenizer.
type settings struct {
	Class          string          `json:"tokenizer_class"`
	AutoMap        json.RawMessage `json:"auto_map"`
	Legacy         bool
	AddPrefixSpace *bool                     `json:"add_prefix_space"`
	SplitSpecial   bool                      `json:"split_special_tokens"`
	Listed         map[step.Token]addedToken `json:"added_tokens_decoder"`

	modelType string
	keys      map[string]json.RawMessage // all of them, among which eos_token and its like
	older     map[string]step.Token      // added_tokens.json
}

func decodeFile(path string, into ...any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("load tokenizer: %w", err)
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), data)
	for _, v := range into {
		if err == nil {
			err = json.Unmarshal(data, v)
		}
	}
	if err != nil {
		return fmt.Errorf("%s is not the expected UTF-8 JSON (%w): download it again", path, err)
	}
	return nil
}

// readSettings takes a missing file for an empty one.
func readSettings(dir string) (*settings, error) {
	var failed error
	read := func(name string, into ...any) {
		if err := decodeFile(filepath.Join(dir, name), into...); failed == nil && !errors.Is(err, fs.ErrNotExist) {
			failed = err
		}
	}
	var model struct {
		Type  string `json:"model_type"`
		Class string `json:"tokenizer_class"`
	}
	read("config.json", &model)
	s := &settings{Class: model.Class, modelType: model.Type}
	read("tokenizer_config.json", s, &s.keys)
	if s.Listed != nil { // it replaced the other two files
		return s, failed
	}
	const additional = "additional_special_tokens"
	var tokenMap map[string]json.RawMessage
	read("special_tokens_map.json", &tokenMap)
	read("added_tokens.json", &s.older)
	if s.keys[additional] != nil {
		delete(tokenMap, additional)
	}
	if s.keys == nil {
		s.keys = tokenMap
	} else {
		maps.Copy(s.keys, tokenMap)
	}
	return s, failed
}

// roles are the keys that name a special token, in the order in which transformers adds them.
var roles = []string{"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"}

// special returns the token that has a role, whose Content is "" if none has.
func (s *settings) special(role string, c tokenizerClass) addedToken {
	raw, given := s.keys[role]
	if !given {
		return addedToken{Content: c.roles[role], Special: true}
	}
	var a addedToken
	if json.Unmarshal(raw, &a) != nil { // a key such as add_bos_token
		return addedToken{}
	}
	a.Special = true
	return a
}

// specials returns the tokens that have a role, and the other special ones that the settings name.
func (s *settings) specials(c tokenizerClass) (withRole, others []addedToken) {
	all := slices.Clone(roles)
	for _, key := range slices.Sorted(maps.Keys(s.keys)) {
		if strings.HasSuffix(key, "_token") && !slices.Contains(roles, key) {
			all = append(all, key)
		}
	}
	for _, role := range all {
		withRole = append(withRole, s.special(role, c))
	}
	for _, key := range []string{"extra_special_tokens", "additional_special_tokens"} {
		var list []addedToken
		var byRole map[string]addedToken
		if json.Unmarshal(s.keys[key], &list) == nil {
			others = append(others, list...)
		} else if json.Unmarshal(s.keys[key], &byRole) == nil {
			for _, role := range slices.Sorted(maps.Keys(byRole)) {
				withRole = append(withRole, byRole[role])
			}
		}
	}
	return withRole, others
}

// addedTokens returns the added tokens in the order in which transformers adds them. inFile are tokenizer.json's.
func (s *settings) addedTokens(c tokenizerClass, inFile []addedToken) (tokens []addedToken) {
	if c.rebuild == nil {
		tokens = slices.Clone(inFile)
	}
	withRole, others := s.specials(c)
	specials := slices.Concat(withRole, others)
	listed := s.Listed
	if listed == nil {
		listed = map[step.Token]addedToken{}
		for name, id := range s.older {
			special := hasToken(specials, name)
			listed[id] = addedToken{Content: name, Special: special, Normalized: !special}
		}
		for _, a := range inFile {
			listed[a.ID] = a
		}
	}
	for _, id := range slices.Sorted(maps.Keys(listed)) {
		a := listed[id]
		a.Special = a.Special || hasToken(withRole, a.Content)
		tokens = append(tokens, a)
	}
	for _, a := range specials {
		if c.resetsSpecials {
			tokens = append(tokens, addedToken{Content: a.Content, Special: true})
		} else if !hasToken(tokens, a.Content) {
			tokens = append(tokens, a)
		}
	}
	return tokens
}

func hasToken(tokens []addedToken, name string) bool {
	return slices.ContainsFunc(tokens, func(a addedToken) bool { return a.Content == name })
}

// EOS returns the id of the tokenizer's eos_token, or none if a model's folder
// names none. It is quicker than Load, and takes tokenizers that Load refuses.
func EOS(dir string) ([]step.Token, error) {
	if IsTekken(dir) {
		return tekkenEOS(dir)
	}
	s, err := readSettings(dir)
	if err != nil {
		return nil, err
	}
	var f struct {
		AddedTokens  []addedToken `json:"added_tokens"`
		PreTokenizer *component   `json:"pre_tokenizer"`
		Model        struct{ Vocab json.RawMessage }
	}
	if err := decodeFile(filepath.Join(dir, tokenizerFile), &f); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	c := s.class(f.PreTokenizer)
	name := s.special("eos_token", c).Content
	tokens := s.addedTokens(c, f.AddedTokens)
	var vocab map[string]step.Token
	if json.Unmarshal(f.Model.Vocab, &vocab) == nil {
		tokens = assignIDs(tokens, vocab)
	} else { // without a BPE vocabulary, the ids that the files state must do
		tokens = f.AddedTokens
		for id, a := range s.Listed {
			tokens = append(tokens, addedToken{Content: a.Content, ID: id})
		}
	}
	for _, a := range tokens {
		if a.Content == name {
			return []step.Token{a.ID}, nil
		}
	}
	return nil, nil
}
