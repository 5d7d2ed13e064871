package sim

import "github.com/nearkv/nearkv/internal/step"

// Guess is every token of every draft.
const Guess step.Token = 1

// draw gives each row that guesses the token Guess. Any other row draws that with the chance Acceptance, and otherwise token 0.
func (d *Device) draw(b *step.Batch) {
	clear(b.Samples)
	queries := b.Queries
	for i := range b.Samples {
		for len(queries) > 0 && queries[0].Row+queries[0].Rows <= int(b.Sampled[i]) {
			queries = queries[1:]
		}
		guesses := len(queries) > 0 && queries[0].Guesses
		if guesses || d.Acceptance > 0 && d.clock.text.Float64() < d.Acceptance {
			b.Samples[i].Token = Guess
		}
	}
}
