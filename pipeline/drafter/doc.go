// Package drafter has a second, smaller model draft for the one that is served, or that one's own MTP head.
// It is not part of the stable API, and may change.
//
// A second model has a device, an executor and a pool of pages to itself, and no workers. Either draws with each request's own
// sampling, seed and positions, so its draw is the served model's wherever their logits are close.
//
// Invariants:
//
//   - A draft changes only speed. Whatever it lacks, be it pages, context or a token's id, the drafter drafts less and fails no request.
//   - A page belongs to one sequence, and a row attends only to positions that its own sequence has stored. There is no prefix cache.
//   - A second model reads a sequence only when it is asked to draft for it, and then a bounded number of tokens in a call. A head follows every step.
//   - A step of the served model never runs beside one of its passes.
package drafter
