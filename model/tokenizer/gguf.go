package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/gguf"
)

// Limits on a SentencePiece vocabulary, whose merges are derived. Published ones have pieces of under 100 bytes, and two merges for each.
const (
	maxPieceBytes     = 1 << 10
	maxMergesPerPiece = 16
)

var ggufRegexes = map[gguf.Pattern]string{
	gguf.GPT2: gpt2Regex, gguf.Llama3: llama3Regex, gguf.Qwen2: qwenRegex, gguf.Tekken: nemoRegex, gguf.O200k: o200kRegex, gguf.Qwen35: qwen35Regex,
}

// loadGGUF builds the tokenizer that llama.cpp builds from a file.
func loadGGUF(path string) (*Tokenizer, error) {
	h, err := gguf.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if !h.HasVocabulary() {
		return nil, fmt.Errorf("the vocabulary of %s: %w", path, fs.ErrNotExist)
	}
	t, err := fromMetadata(h.Metadata)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return t, nil
}

func fromMetadata(m gguf.Metadata) (*Tokenizer, error) {
	v, err := m.Vocabulary()
	if err != nil {
		return nil, err
	}
	f := &file{prefix: v.Prefix, Model: modelSpec{Vocab: make(map[string]step.Token, len(v.Tokens)), Merges: mergeList{}}}
	for id, token := range v.Tokens {
		if other, twice := f.Model.Vocab[token.Text]; twice && token.Text != "" {
			return nil, fmt.Errorf("tokens %d and %d are both %.80q: convert the model again", other, id, token.Text)
		}
		f.Model.Vocab[token.Text] = step.Token(id)
		if token.Kind == gguf.Control || token.Kind == gguf.Unknown || token.Kind == gguf.UserDefined {
			f.AddedTokens = append(f.AddedTokens, addedToken{Content: token.Text, Special: token.Kind != gguf.UserDefined, stripsASCII: token.StripsSpace})
		}
	}
	switch v.Pattern {
	case gguf.SentencePiece:
		f.describeSpaceMarks(v)
		err = f.deriveMerges(v)
	case gguf.Gemma4:
		f.describeSpaceMarks(v)
		f.takeMerges(v)
	default:
		f.describeByteLevel(v)
	}
	if err != nil {
		return nil, err
	}
	t, err := f.build()
	if err != nil {
		return nil, err
	}
	t.suffix = v.Suffix
	for id := range min(len(v.Tokens), len(t.pieces)) {
		if v.Tokens[id].Kind == gguf.Unused { // a name that the converter made up for a row of padding
			t.pieces[id] = piece{}
		}
	}
	return t, nil
}

func (f *file) describeByteLevel(v *gguf.Vocabulary) {
	var steps []component
	if v.Digits {
		steps = append(steps, component{Type: "Digits", IndividualDigits: true})
	}
	steps = append(steps, splitIntoBytes(ggufRegexes[v.Pattern])...)
	f.PreTokenizer, f.Decoder = &component{Type: "Sequence", Pretokenizers: steps}, &component{Type: "ByteLevel"}
	f.Model.IgnoreMerges = v.WholeWords
	f.takeMerges(v)
}

func (f *file) takeMerges(v *gguf.Vocabulary) {
	f.Model.Merges = make(mergeList, len(v.Merges))
	for rank, pair := range v.Merges {
		f.Model.Merges[rank] = strings.SplitN(pair, " ", 2)
	}
}

func (f *file) describeSpaceMarks(v *gguf.Vocabulary) {
	replace := markSpaces()
	f.Normalizer, f.Decoder = &replace, sentencePieceDecoder(v.SpacePrefix)
	if v.SpacePrefix {
		f.Normalizer = &component{Type: "Sequence", Normalizers: []component{{Type: "Prepend", Prepend: spaceMark}, replace}}
	}
	f.Model.ByteFallback = true
}

// deriveMerges takes any two pieces that make a third, ranked by its score.
func (f *file) deriveMerges(v *gguf.Vocabulary) error {
	spec := &f.Model
	tokens := slices.Clone(v.Tokens)
	slices.SortStableFunc(tokens, func(a, b gguf.Token) int { return cmp.Compare(b.Score, a.Score) })
	merges := func(text string) bool { // A byte stands in for a character only once merging is over.
		id, ok := spec.Vocab[text]
		return ok && v.Tokens[id].Kind != gguf.Byte
	}
	rank := 0
	for i, token := range tokens {
		if i > 0 && token.Score != tokens[i-1].Score {
			rank++
		}
		if len(token.Text) > maxPieceBytes || len(spec.Merges) > maxMergesPerPiece*len(tokens) {
			return errors.New("its vocabulary has pieces far longer than SentencePiece makes: convert the model again")
		}
		for cut := range token.Text {
			left, right := token.Text[:cut], token.Text[cut:]
			if cut > 0 && merges(left) && merges(right) {
				spec.Merges, spec.ranks = append(spec.Merges, []string{left, right}), append(spec.ranks, rank)
			}
		}
	}
	return nil
}
