package tokenizer

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// The tokens that start and end a text in every tekken.json, which does not say so itself.
const (
	TekkenBOS = "<s>"
	TekkenEOS = "</s>"
)

// maxTekkenSpecials bounds the special tokens, most of which a file only counts. Published ones have 1,000.
const maxTekkenSpecials = 1 << 16

// olderSpecials are those of a file that lists none, which versions up to v7 may.
var (
	olderVersions = []string{"v1", "v2", "v3", "v7"}
	olderSpecials = []string{
		"<unk>", TekkenBOS, TekkenEOS, "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]", "[TOOL_CALLS]",
		"[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]", "[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]",
	}
)

// tekken is tekken.json. Ids count the special tokens first, and then the vocabulary by rank, up to Config.Tokens.
type tekken struct {
	Config struct {
		Pattern  string
		Version  string
		Tokens   int `json:"default_vocab_size"`
		Specials int `json:"default_num_special_tokens"`
	}
	Vocab []struct {
		Rank  int
		Bytes []byte `json:"token_bytes"`
	}
	Specials []struct {
		Rank int
		Name string `json:"token_str"`
	} `json:"special_tokens"`
}

// IsTekken reports whether a folder's tokenizer is its tekken.json.
func IsTekken(dir string) bool {
	_, usual := os.Stat(filepath.Join(dir, tokenizerFile))
	_, err := os.Stat(filepath.Join(dir, tekkenFile))
	return errors.Is(usual, fs.ErrNotExist) && err == nil
}

func loadTekken(dir string) (*Tokenizer, error) {
	path := filepath.Join(dir, tekkenFile)
	var k tekken
	if err := decodeFile(path, &k); err != nil {
		return nil, err
	}
	t, err := k.build()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func tekkenEOS(dir string) ([]step.Token, error) {
	path := filepath.Join(dir, tekkenFile)
	var k tekken
	if err := decodeFile(path, &k); err != nil {
		return nil, err
	}
	names, err := k.specialNames()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return []step.Token{step.Token(slices.Index(names, TekkenEOS))}, nil
}

// specialNames returns the special tokens by id. TekkenBOS and TekkenEOS are among them.
func (k *tekken) specialNames() (names []string, err error) {
	for id, token := range k.Specials {
		if token.Rank != id || token.Name == "" {
			return nil, fmt.Errorf("special token %d has rank %d and the name %.80q: download the file again", id, token.Rank, token.Name)
		}
		names = append(names, token.Name)
	}
	if k.Specials == nil && slices.Contains(olderVersions, k.Config.Version) {
		names = slices.Clone(olderSpecials)
	}
	if !slices.Contains(names, TekkenBOS) || !slices.Contains(names, TekkenEOS) {
		return nil, fmt.Errorf("a file of version %.20q must list special_tokens, with %s and %s: download it again", k.Config.Version, TekkenBOS, TekkenEOS)
	}
	if k.Config.Specials < len(names) || k.Config.Specials > maxTekkenSpecials {
		return nil, fmt.Errorf("default_num_special_tokens is %d, outside %d to %d: download the file again", k.Config.Specials, len(names), maxTekkenSpecials)
	}
	for id := len(names); id < k.Config.Specials; id++ {
		names = append(names, fmt.Sprintf("<SPECIAL_%d>", id))
	}
	return names, nil
}

func (k *tekken) build() (*Tokenizer, error) {
	specials, err := k.specialNames()
	if err != nil {
		return nil, err
	}
	ordinary, err := k.ordinaryTokens()
	if err != nil {
		return nil, err
	}
	f := &file{prefix: []step.Token{step.Token(slices.Index(specials, TekkenBOS))}}
	f.Model = modelSpec{Vocab: make(map[string]step.Token, k.Config.Tokens), Merges: mergeList{}, IgnoreMerges: true}
	for id, text := range slices.Concat(specials, ordinary) {
		if other, twice := f.Model.Vocab[text]; twice {
			return nil, fmt.Errorf("tokens %d and %d are both %.80q: download the file again", other, id, text)
		}
		f.Model.Vocab[text] = step.Token(id)
	}
	for _, name := range specials {
		f.AddedTokens = append(f.AddedTokens, addedToken{Content: name, Special: true})
	}
	// As in tiktoken, any two ordinary tokens that make a third merge, at the third's rank.
	isOrdinary := func(text string) bool { return int(f.Model.Vocab[text]) >= len(specials) }
	for rank, text := range ordinary {
		for cut := range text {
			if left, right := text[:cut], text[cut:]; isOrdinary(left) && isOrdinary(right) {
				f.Model.Merges, f.Model.ranks = append(f.Model.Merges, []string{left, right}), append(f.Model.ranks, rank)
			}
		}
	}
	f.PreTokenizer, f.Decoder = &component{Type: "Sequence", Pretokenizers: splitIntoBytes(k.Config.Pattern)}, &component{Type: "ByteLevel"}
	return f.build()
}

// ordinaryTokens returns the part of the vocabulary that the model has, spelt in the byte alphabet.
func (k *tekken) ordinaryTokens() ([]string, error) {
	count := k.Config.Tokens - k.Config.Specials
	if count < 256 || count > len(k.Vocab) {
		return nil, fmt.Errorf("default_vocab_size leaves %d ordinary tokens, outside 256 to the %d in vocab: download the file again", count, len(k.Vocab))
	}
	var alphabet [256]rune
	for r := range rune(2 * len(alphabet)) {
		if b, ok := alphabetByte(r); ok {
			alphabet[b] = r
		}
	}
	texts := make([]string, count)
	for rank, token := range k.Vocab[:count] {
		if token.Rank != rank || len(token.Bytes) == 0 || len(token.Bytes) > maxPieceBytes {
			return nil, fmt.Errorf("token %d of vocab has rank %d and %d bytes: download the file again", rank, token.Rank, len(token.Bytes))
		}
		spelt := make([]rune, len(token.Bytes))
		for i, b := range token.Bytes {
			spelt[i] = alphabet[b]
		}
		texts[rank] = string(spelt)
	}
	return texts, nil
}
