// Package grammar constrains decoding: it tells which tokens may come next, so
// that the output is a sentence of a Rule, such as an instance of a JSON Schema.
//
// A rule becomes a program: a nondeterministic automaton over bytes, with one
// procedure for each kind of JSON value and one counter in each procedure. A
// Matcher runs every thread of it at once, on stacks that they share. What one
// token can see of that state is its view, and the view is the key of the mask
// cache. A miss walks the vocabulary's trie with an automaton that is
// determinised as it goes.
//
// Invariants:
//
//   - Every sentence of a schema's rule is valid UTF-8 JSON that satisfies the
//     schema. A rule may leave valid instances out; it never lets others in.
//     A sentence of Parameters is such JSON once Arguments has read its values,
//     and one in another Notation once its names and strings have JSON's quotes.
//   - There are no dead ends: whatever cannot be completed is left out of the
//     program, so every live thread can reach the end.
//   - A keyword that is not enforced is refused by name. Notation.LooseObject
//     alone passes over it, and so lets in the instances that break it.
//   - Equal views have equal masks, so the cache changes speed only.
//   - Time and memory are bounded, whatever the schema: see limits.go.
//   - Rules and grammars never change. No lock is held while anything is computed.
//
// It is not part of the stable API, and may change.
package grammar
