package step

import (
	"math"
	"testing"
)

func TestRepeatsAreTheAcceptedTokensOfDraftsThatFail(t *testing.T) {
	for _, acceptance := range []float64{0, 0.3, 0.9, 1} {
		var want float64
		for drafted := range MaxDraft {
			if got := Repeats(acceptance, drafted); !(math.Abs(got-want) < 1e-9) {
				t.Fatalf("%v for %d tokens at %v, want %v", got, drafted, acceptance, want)
			}
			want += float64(drafted) * math.Pow(acceptance, float64(drafted)) * (1 - acceptance)
		}
	}
}
