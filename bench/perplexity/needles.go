package perplexity

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"

	"github.com/nearkv/nearkv/internal/step"
)

// owners tell the needles of one prompt apart.
var owners = strings.Fields(`falcon walrus otter badger heron lizard panda salmon tiger beaver camel donkey eagle ferret goose hamster
	jaguar koala lemur moose parrot rabbit spider turtle weasel zebra bison cobra dolphin gorilla horse leopard
	monkey octopus penguin raven shark swan whale wolf bear crab deer frog goat lion mouse owl`)

// needle is a sentence that is hidden in a prompt, and that the model later has to complete.
type needle struct {
	sentence    []step.Token
	cue, answer []step.Token
}

// newNeedles returns the same ones in every run.
func newNeedles(count int, encode func(string) ([]step.Token, error)) (needles []needle, err error) {
	rng := rand.New(rand.NewPCG(1, 1))
	for _, owner := range owners[:count] {
		cue := "\n\nThe secret number of the " + owner + " is"
		whole := fmt.Sprint(cue, " ", 100_000+rng.IntN(900_000))
		var tokens [3][]step.Token
		for i, text := range []string{cue, whole, whole + ".\n\n"} {
			tokens[i], err = encode(text)
			if err != nil {
				return nil, err
			}
		}
		n := len(tokens[0])
		if len(tokens[1]) <= n || !slices.Equal(tokens[1][:n], tokens[0]) {
			return nil, fmt.Errorf("--needles: this tokenizer joins the number in %q to the words before it", whole)
		}
		needles = append(needles, needle{sentence: tokens[2], cue: tokens[0], answer: tokens[1][n:]})
	}
	return needles, nil
}

// hide spreads the needles evenly over the prompt of a sequence, whose last tokens make room for them.
func hide(sequence []step.Token, promptTokens int, needles []needle) ([]step.Token, error) {
	text := promptTokens
	for _, n := range needles {
		text -= len(n.sentence)
	}
	if text <= len(needles) {
		return nil, fmt.Errorf("%d needles do not fit a prompt of %d tokens: raise --prompt-tokens", len(needles), promptTokens)
	}
	hidden := slices.Clone(sequence)
	for i, n := range slices.Backward(needles) {
		hidden = slices.Insert(hidden, (i+1)*text/(len(needles)+1), n.sentence...)
	}
	return hidden[:len(sequence)], nil
}
