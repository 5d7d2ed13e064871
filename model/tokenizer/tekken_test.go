package tokenizer

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/nearkv/nearkv/internal/step"
)

func TestTekkenMatchesMistralCommon(t *testing.T) {
	dir := filepath.Join(*fixtures, "tekken")
	tok := mustLoad(t, dir)
	rows := readJSON[[][3]string](t, dir, "encode.json")
	if len(rows) == 0 {
		t.Fatal("there are no texts")
	}
	for _, want := range rows {
		ids := mustEncode(t, tok, want[0], true)
		got := [3]string{want[0], join(ids), checksum(decode(t, tok, nil, ids, true))}
		if len(ids) > 64 {
			got[1] = "crc " + checksum(got[1])
		}
		if got != want {
			t.Errorf("text, ids and decoding:\n got %+q\nwant %+q", got, want)
		}
	}
}

// writeTekken changes the fixture's text, and puts it in dir.
func writeTekken(t *testing.T, dir, from, to string) string {
	data, err := os.ReadFile("testdata/tekken/tekken.json")
	if err == nil {
		err = os.WriteFile(filepath.Join(dir, tekkenFile), []byte(strings.Replace(string(data), from, to, 1)), 0o600)
	}
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

func TestTekkenTakesTheSpecialTokensThatItLists(t *testing.T) {
	dir := writeTekken(t, t.TempDir(), `"vocab":`,
		`"special_tokens":[{"rank":0,"token_str":"</s>"},{"rank":1,"token_str":"[ARGS]"},{"rank":2,"token_str":"<s>"}],"vocab":`)
	if got, want := mustEncode(t, mustLoad(t, dir), "[ARGS]a<SPECIAL_3>", true), []step.Token{2, 1, 24 + 'a', 3}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if eos, err := EOS(dir); !slices.Equal(eos, []step.Token{0}) {
		t.Errorf("EOS is %v, %v; want 0", eos, err)
	}
}

func TestTekkenIsNotReadBesideTokenizerJSON(t *testing.T) {
	dir := writeTokenizer(t, `{"model": {"vocab": {"a": 7}, "merges": []}, "decoder": {"type": "ByteLevel"}}`)
	writeTekken(t, dir, "", "")
	if got := mustEncode(t, mustLoad(t, dir), "a", true); !slices.Equal(got, []step.Token{7}) {
		t.Errorf("got %v, want 7", got)
	}
}

func TestTekkenErrorsNameTheCause(t *testing.T) {
	for _, c := range [][3]string{
		{`"version":"v7"`, `"version":"v11"`, `version "v11" must list special_tokens`},
		{`"vocab":`, `"special_tokens":[{"rank":1,"token_str":"<s>"}],"vocab":`, "special token 0 has rank 1"},
		{`_special_tokens":24`, `_special_tokens":3`, "default_num_special_tokens is 3"},
		{`_special_tokens":24`, `_special_tokens":2000000000`, "default_num_special_tokens is 2000000000"},
		{`"default_vocab_size":`, `"default_vocab_size":9`, "default_vocab_size leaves"},
		{`"default_vocab_size":`, `"default_vocab_size":-`, "default_vocab_size leaves"},
		{`"rank":5,`, `"rank":6,`, "token 5 of vocab has rank 6"},
		{`"AQ=="`, `""`, "0 bytes"},
		{`"AQ=="`, `"AA=="`, "tokens 24 and 25"},
		{`"AQ=="`, `"?"`, "base64"},
		{`"pattern":"`, `"pattern":"x|`, "pattern `x|"},
	} {
		_, err := Load(writeTekken(t, t.TempDir(), c[0], c[1]))
		if err == nil || !strings.Contains(err.Error(), c[2]) || !strings.Contains(err.Error(), tekkenFile) || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("%s: got %v, want an error with %s", c[1], err, c[2])
		}
	}
}
