package sim

import "github.com/nearkv/nearkv/internal/step"

// Guess is every token of every draft.
const Guess step.Token = 1

// draw gives each row that guesses the token Guess. Any other row draws that with the chance Acceptance, and otherwise token 0.
func (d *Device) draw(b *step.Batch) {
	clear(b.Samples)
	queries := b.Queries
	for i := 0; d.Acceptance > 0 && i < len(b.Samples); i++ {
		if d.clock.text.Float64() < d.Acceptance {
			b.Samples[i].Token = Guess
		}
	}
	for i := range b.Samples {
		for len(queries) > 0 && queries[0].Row < int(b.Sampled[i]) {
			queries = queries[1:]
		}
		if len(queries) > 0 && queries[0].Row == int(b.Sampled[i]) && queries[0].Guesses {
			b.Samples[i].Token = Guess
		}
	}
}
