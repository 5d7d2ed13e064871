package tokenizer

import (
	"fmt"
	"path/filepath"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/gguf"
)

const (
	tokenizerFile = "tokenizer.json"
	tekkenFile    = "tekken.json" // Mistral's own format, which is read only in its place
)

// file is tokenizer.json.
type file struct {
	AddedTokens   []addedToken `json:"added_tokens"`
	Normalizer    *component
	PreTokenizer  *component `json:"pre_tokenizer"`
	PostProcessor *component `json:"post_processor"`
	Decoder       *component
	Model         modelSpec

	prefix []step.Token // what a class puts before the text, in place of a post-processor
}

// component holds the settings of any normalizer, pre-tokenizer,
// post-processor or decoder; Type says which of them count.
type component struct {
	Type string

	Normalizers, Pretokenizers, Processors, Decoders []component // Sequence

	Pattern          struct{ String, Regex string } // Replace, Split
	Content          string                         // Replace, Strip
	Prepend          string                         // Prepend
	Behavior         string                         // Split
	Invert           bool                           // Split
	IndividualDigits bool                           `json:"individual_digits"` // Digits
	AddPrefixSpace   *bool                          `json:"add_prefix_space"`  // ByteLevel, Metaspace
	UseRegex         *bool                          `json:"use_regex"`         // ByteLevel
	Replacement      string                         // Metaspace
	PrependScheme    string                         `json:"prepend_scheme"` // Metaspace
	Split            *bool                          // Metaspace
	Start, Stop      int                            // Strip

	Single        []struct{ SpecialToken, Sequence *struct{ ID string } } // TemplateProcessing
	SpecialTokens map[string]struct{ IDs []step.Token }                   `json:"special_tokens"`
}

// steps lists c, or what it holds if it is a Sequence.
func (c *component) steps() []component {
	if c == nil {
		return nil
	}
	if c.Type != "Sequence" {
		return []component{*c}
	}
	var all []component
	for _, list := range [][]component{c.Normalizers, c.Pretokenizers, c.Processors, c.Decoders} {
		for i := range list {
			all = append(all, list[i].steps()...)
		}
	}
	return all
}

// splitIntoBytes returns the pre-tokenizers that cut a text into a pattern's matches, for byte-level BPE.
func splitIntoBytes(regex string) []component {
	split := component{Type: "Split", Behavior: "Isolated"}
	split.Pattern.Regex = regex
	return []component{split, {Type: "ByteLevel", AddPrefixSpace: new(false), UseRegex: new(false)}}
}

// orTrue reads a setting that is on unless the file says otherwise.
func orTrue(b *bool) bool { return b == nil || *b }

func unsupported(format string, args ...any) error {
	return fmt.Errorf("%s is not supported: use a model with the tokenizer of Llama, SmolLM2, Mistral, Qwen, Gemma or GPT-2",
		fmt.Sprintf(format, args...))
}

// Load reads dir/tokenizer.json and the settings beside it, as transformers'
// AutoTokenizer does, or else dir/tekken.json. The error matches fs.ErrNotExist if there is neither.
// In place of a folder, it takes a GGUF file.
func Load(dir string) (*Tokenizer, error) {
	if gguf.Is(dir) {
		return loadGGUF(dir)
	}
	if IsTekken(dir) {
		return loadTekken(dir)
	}
	f, err := readFile(dir)
	if err != nil {
		return nil, err
	}
	t, err := f.build()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Join(dir, tokenizerFile), err)
	}
	return t, nil
}

// readFile returns tokenizer.json with the settings applied.
func readFile(dir string) (*file, error) {
	path := filepath.Join(dir, tokenizerFile)
	var f file
	err := decodeFile(path, &f)
	// A Unigram vocabulary fails to parse, and its type is the better message.
	if f.Model.Type != "" && f.Model.Type != "BPE" {
		return nil, fmt.Errorf("%s: %w", path, unsupported("model %q", f.Model.Type))
	}
	if err != nil {
		return nil, err
	}
	s, err := readSettings(dir)
	if err != nil {
		return nil, err
	}
	return &f, f.configure(s)
}

func (f *file) build() (*Tokenizer, error) {
	fillClasses()
	pre, normalizers := f.PreTokenizer.steps(), f.Normalizer.steps()
	if cutsAtNoSpace(normalizers, pre) {
		pre = nil
	}
	model, err := newBPE(&f.Model, endsInByteLevel(pre))
	if err != nil {
		return nil, err
	}
	t := &Tokenizer{model: model, prefix: f.prefix}
	t.normalize, err = newNormalizer(normalizers)
	if err != nil {
		return nil, err
	}
	notPrepending := slices.DeleteFunc(slices.Clone(normalizers), func(c component) bool { return c.Type == "Prepend" })
	t.normalizeContinued, err = newNormalizer(notPrepending)
	if err != nil {
		return nil, err
	}
	t.preTokenize, err = newPreTokenizer(pre, model.lastStage())
	if err != nil {
		return nil, err
	}
	added := t.addTokens(f.AddedTokens, f.Model.Vocab)
	t.stableSpaces = hasStableSpaces(normalizers, pre, model, added)
	t.decoding, err = newDecoding(f.Decoder.steps(), f.Model.Vocab, added)
	if err != nil {
		return nil, err
	}
	for _, c := range f.PostProcessor.steps() {
		if err := t.addPostProcessor(c); err != nil {
			return nil, err
		}
	}
	return t, nil
}

// cutsAtNoSpace is true of Gemma's tokenizer.json, which replaces every space and then cuts at spaces.
func cutsAtNoSpace(normalizers, pre []component) bool {
	return len(normalizers) == 1 && normalizers[0].Type == "Replace" && normalizers[0].Pattern.String == " " && normalizers[0].Content == spaceMark &&
		len(pre) == 1 && pre[0].Type == "Split" && pre[0].Pattern.String == " " && !pre[0].Invert
}

func (t *Tokenizer) addPostProcessor(c component) error {
	if c.Type == "ByteLevel" { // moves offsets only
		return nil
	}
	if c.Type != "TemplateProcessing" {
		return unsupported("post-processor %q", c.Type)
	}
	var prefix []step.Token
	side, texts := &prefix, 0
	for _, item := range c.Single {
		if item.SpecialToken == nil {
			side = &t.suffix
			texts++
			continue
		}
		special, ok := c.SpecialTokens[item.SpecialToken.ID]
		if !ok {
			return fmt.Errorf("the post-processor uses %q, which its special_tokens lack: download the file again", item.SpecialToken.ID)
		}
		*side = append(*side, special.IDs...)
	}
	if texts != 1 {
		return unsupported("a TemplateProcessing that holds the text %d times", texts)
	}
	t.prefix = append(prefix, t.prefix...)
	return nil
}
