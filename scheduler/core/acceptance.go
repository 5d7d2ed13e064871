package core

// These are in trials. An estimate follows about so many, and starts from another as if that were priorTrials of its own.
const (
	sequenceTrials, engineTrials = 64, 1024
	priorTrials                  = 4
)

// acceptance estimates how often a drafted token is right, given that those before it were.
type acceptance struct{ hits, trials float64 }

func (a *acceptance) rate(prior float64) float64 {
	return (a.hits + priorTrials*prior) / (a.trials + priorTrials)
}

// fade forgets one part in so many.
func (a *acceptance) fade(parts float64) {
	a.hits -= a.hits / parts
	a.trials -= a.trials / parts
}

func (a *acceptance) count(hit bool, memory float64) {
	a.fade(memory)
	a.trials++
	if hit {
		a.hits++
	}
}
