package chat

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/ardanlabs/jinja"
	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/nearkv/nearkv/model/gguf"
	"github.com/nearkv/nearkv/model/tokenizer"
	"github.com/nearkv/nearkv/model/wrapper"
	"github.com/nearkv/nearkv/server/answer"
)

// ErrNoTemplate means that the model has no chat template, as is usual for a base model.
var ErrNoTemplate = errors.New("the model has no chat template")

// The files of a model's folder that concern chat.
const (
	jinjaFile   = "chat_template.jinja"
	toolUseFile = "additional_chat_templates/tool_use.jinja"
	configFile  = "tokenizer_config.json"
	mapFile     = "special_tokens_map.json"
)

// settings is the top level of a JSON file.
type settings map[string]json.RawMessage

// source is a template's text, and where it came from.
type source struct{ text, origin string }

// Load reads the model's template from dir: chat_template.jinja and
// additional_chat_templates/tool_use.jinja, or else tokenizer_config.json, or else a processor's files. dir may also be a GGUF file.
// An override, unless it is "", replaces them: it is a file's path or a template.
func Load(dir, override string) (*Template, error) {
	config, err := readConfig(dir)
	if err != nil {
		return nil, err
	}
	var plain, withTools source
	fix := "put a corrected chat_template.jinja in the model's folder, or give one with --chat-template"
	if gguf.Is(dir) {
		fix = "give a corrected one with --chat-template"
	}
	if override != "" {
		plain, err = readOverride(override)
		fix = "correct it"
	} else {
		plain, withTools, err = findSources(dir, config)
	}
	if err != nil {
		return nil, err
	}
	build := func(s source) (*program, error) {
		p, err := compile(s.text, tokenizer.Escape)
		if err != nil {
			return nil, fmt.Errorf("cannot use the chat template in %s (%w): %s", s.origin, err, fix)
		}
		p.specials, err = specialTokens(dir, config, p.names)
		return p, err
	}
	t := new(Template)
	t.plain, err = build(plain)
	t.withTools = t.plain
	if err == nil && withTools.text != "" {
		t.withTools, err = build(withTools)
	}
	if err != nil {
		return nil, err
	}
	return t, nil
}

var thinkingChunk = regexp.MustCompile(`type\W*==\s*['"]thinking['"]`)

// compile takes mark, which turns the source's text and strings into marked text.
func compile(text string, mark func(string) string) (*program, error) {
	p := &program{source: text, format: answer.Detect(text).Format}
	p.markOwn, p.markAnswer, p.markSystem = tokenizer.Escape, tokenizer.Escape, tokenizer.Escape
	p.chunks = strings.Contains(text, "[THINK]") && thinkingChunk.MatchString(text) && !strings.Contains(text, "reasoning_content")
	adapted, names, err := adapt(text, func(literal string) string {
		p.literals = append(p.literals, literal)
		return mark(literal)
	})
	if err != nil {
		return nil, err
	}
	p.names = names
	p.compiled, err = jinja.Compile(adapted)
	return p, err
}

// wrappers match the start of files that hold a template, or show one. Such a
// file may compile, and would then put what surrounds the template in every prompt.
var wrappers = []struct {
	start     *regexp.Regexp
	what, fix string
}{
	{regexp.MustCompile(`^\s*(\[\s*\{\s*|\{\s*|)"[^"\n]*"\s*:`), "JSON", "save the template alone, as `jq -r .chat_template` prints it"},
	{regexp.MustCompile(`^\s*".*\\n.*",?\s*$`), "a quoted string", "save the template without quotes and escapes, as `jq -r .` prints it"},
	{regexp.MustCompile(`(?i)^\s*(<!--.*-->\s*)*<(!doctype|html|\?xml)`), "a web page", "download the raw file"},
	{regexp.MustCompile(`^\s*[\w.]*chat.template\s*[:=]`), "a setting", "save only its value"},
	{regexp.MustCompile("^\\s*```"), "Markdown", "remove the lines with ```"},
}

// CheckOverride refuses a --chat-template that is no template file, as Load would, but needs no model.
// It leaves a pipe to Load, since that can be read only once.
func CheckOverride(override string) error {
	info, err := os.Stat(override)
	if override == "" || err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		return nil
	}
	_, err = readOverride(override)
	return err
}

// readOverride takes override for a template only if it has a tag, so that a mistyped path is an error.
func readOverride(override string) (source, error) {
	text, err := readText(override)
	s := source{text, override}
	switch {
	case err != nil && tagStart.MatchString(override):
		s = source{override, "--chat-template"}
	case err != nil:
		return source{}, fmt.Errorf("--chat-template is neither a readable file nor a Jinja template: %w", err)
	case text == "":
		return source{}, fmt.Errorf("--chat-template %s is empty: put a Jinja template in it", override)
	}
	for _, w := range wrappers {
		if w.start.MatchString(s.text) {
			return source{}, fmt.Errorf("--chat-template %.100q is %s, not a Jinja template: %s", override, w.what, w.fix)
		}
	}
	return s, nil
}

// findSources returns the templates named default and tool_use. The latter may be empty.
func findSources(dir string, config settings) (plain, withTools source, err error) {
	plain.origin = filepath.Join(dir, jinjaFile)
	plain.text, err = readText(plain.origin)
	if gguf.Is(dir) {
		plain.origin, withTools.origin = dir, dir
		plain.text, withTools.text, err = config.templates(configFile)
	} else if errors.Is(err, fs.ErrNotExist) {
		plain, withTools, err = findInSettings(dir, config)
	} else if err == nil {
		withTools.origin = filepath.Join(dir, toolUseFile)
		withTools.text, err = readText(withTools.origin)
		if errors.Is(err, fs.ErrNotExist) {
			err = nil
		}
	}
	if err == nil && plain.text == "" {
		err = fmt.Errorf("%w: use an instruction-tuned model, or give one with --chat-template", ErrNoTemplate)
	}
	return plain, withTools, err
}

// findInSettings looks in tokenizer_config.json, which is config, and then in the processor's files.
func findInSettings(dir string, config settings) (plain, withTools source, err error) {
	for _, name := range append([]string{configFile}, wrapper.ProcessorFiles...) {
		plain.origin = filepath.Join(dir, name)
		withTools.origin = plain.origin
		if name != configFile {
			config, err = readSettings(plain.origin)
		}
		if err == nil {
			plain.text, withTools.text, err = config.templates(name)
		}
		if err != nil || plain.text != "" {
			break
		}
	}
	return plain, withTools, err
}

func readText(path string) (string, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(encoding.UTF8Validator), data)
	if err != nil {
		return "", fmt.Errorf("%s is not UTF-8 (%w): save it as UTF-8", path, err)
	}
	return string(data), nil
}

// readConfig returns a folder's tokenizer_config.json, or what a GGUF file has in its place.
func readConfig(dir string) (settings, error) {
	if gguf.Is(dir) {
		return readGGUFConfig(dir)
	}
	config, err := readSettings(filepath.Join(dir, configFile))
	if !tokenizer.IsTekken(dir) {
		return config, err
	}
	all := settings{"bos_token": []byte(strconv.Quote(tokenizer.TekkenBOS)), "eos_token": []byte(strconv.Quote(tokenizer.TekkenEOS))}
	maps.Copy(all, config)
	return all, err
}

func readGGUFConfig(path string) (settings, error) {
	h, err := gguf.ReadFile(path)
	if err != nil {
		return nil, err
	}
	config, err := h.TokenizerConfig()
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return config.JSON(), nil
}

// readSettings reads a missing file as an empty one.
func readSettings(path string) (settings, error) {
	text, err := readText(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	var s settings
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		return nil, fmt.Errorf("%s is not a JSON object (%w): download it again", path, err)
	}
	return s, nil
}

// templates returns chat_template, or those named default and tool_use in a list of them.
func (s settings) templates(file string) (plain, withTools string, err error) {
	raw, ok := s["chat_template"]
	if !ok || json.Unmarshal(raw, &plain) == nil {
		return plain, "", nil
	}
	var list []struct{ Name, Template string }
	if json.Unmarshal(raw, &list) != nil {
		return "", "", fmt.Errorf("chat_template in %s must be a string, or a list of objects with name and template", file)
	}
	named := map[string]string{}
	for _, entry := range list {
		named[entry.Name] = entry.Template
	}
	if named["default"] == "" {
		return "", "", fmt.Errorf(`%w named "default", only %q: give one with --chat-template`, ErrNoTemplate, slices.Sorted(maps.Keys(named)))
	}
	return named["default"], named["tool_use"], nil
}

// specialTokens returns the variables such as bos_token among the names that a template uses.
func specialTokens(dir string, config settings, names map[string]bool) (map[string]jinja.Value, error) {
	tokenMap, err := readSettings(filepath.Join(dir, mapFile))
	if err != nil && !gguf.Is(dir) { // which has no files within it
		return nil, err
	}
	// In transformers, the map overrides only a config without added_tokens_decoder.
	all := settings{}
	maps.Copy(all, config)
	for key, raw := range tokenMap {
		if config[key] == nil || config["added_tokens_decoder"] == nil {
			all[key] = raw
		}
	}
	values := map[string]jinja.Value{}
	for name := range names {
		raw, ok := all[name]
		if !ok && (name == "bos_token" || name == "eos_token") {
			// It would render as nothing, and the model would get a malformed prompt.
			return nil, fmt.Errorf("the chat template uses %s: set it in %s, to null if the model has none",
				name, filepath.Join(dir, configFile))
		}
		if !ok || !strings.HasSuffix(name, "_token") || strings.HasPrefix(name, "add_") || string(raw) == "null" {
			continue
		}
		var token struct{ Content string }
		if json.Unmarshal(raw, &token.Content) != nil && (json.Unmarshal(raw, &token) != nil || token.Content == "") {
			return nil, fmt.Errorf("%s in %s is %s: make it a string, or an object with content", name, dir, raw)
		}
		values[name] = jinja.NewString(token.Content)
	}
	return values, nil
}
