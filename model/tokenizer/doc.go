// Package tokenizer turns text into token ids and back, as transformers'
// AutoTokenizer does for a model's folder. It covers the byte-level and SentencePiece-style
// BPE of Llama, SmolLM2, Mistral, Qwen, Gemma, gpt-oss and GPT-2. For a GGUF file, llama.cpp takes AutoTokenizer's place,
// and for a folder with only tekken.json, mistral-common does.
//
// Text passes through added tokens, the normalizer, normalized added tokens,
// the pre-tokenizers, BPE and the post-processor, in that order.
//
// Invariants:
//
//   - Ids equal AutoTokenizer's, because a model was trained on its quirks. So a
//     special token's name in plain text is that token.
//   - No character vanishes. One that AutoTokenizer gives no id is encoded as
//     U+FFFD (SmolLM2 lacks a few control characters).
//   - Under a Guard, a control token comes only from its name with a Mark.
//   - A component or setting that is not implemented is refused by name. The
//     file's truncation and padding do not apply, as in transformers by default.
//   - Encoding takes O(n log n) time at worst, whatever the text, and can be
//     stopped inside a word.
//   - A Cache changes speed only: its ids are those of the whole text at once.
//   - A Tokenizer never changes once loaded.
//
// It is not part of the stable API, and may change.
package tokenizer
