package core

// These are in trials. An estimate follows about so many, and starts from another as if that were priorTrials of its own.
const (
	sequenceTrials, engineTrials = 64, 1024
	priorTrials                  = 4
)

// stepsPerTrial is the most steps that it takes to forget a trial. One that fails wastes about a step.
const stepsPerTrial = 100

// acceptance estimates how often a drafted token is right, given that those before it were.
type acceptance struct{ hits, trials float64 }

func (a *acceptance) rate(prior float64) float64 {
	return (a.hits + priorTrials*prior) / (a.trials + priorTrials)
}

// doubt returns by how much one more hit would raise an estimate, at most.
func (a *acceptance) doubt() float64 { return 1 / (a.trials + priorTrials) }

// fade forgets one part in so many.
func (a *acceptance) fade(parts float64) {
	a.hits -= a.hits / parts
	a.trials -= a.trials / parts
}

// forget is fade for a step in which nothing was tried. A few trials, which may have been bad luck, go sooner than many.
func (a *acceptance) forget(parts float64) {
	a.fade(min(parts, stepsPerTrial*max(1, a.trials)))
}

// without takes out trials that are also in another estimate, so that they do not count twice.
func (a *acceptance) without(some *acceptance) acceptance {
	trials := max(0, a.trials-some.trials)
	return acceptance{hits: max(0, min(trials, a.hits-some.hits)), trials: trials}
}

func (a *acceptance) count(hit bool, memory float64) {
	a.fade(memory)
	a.trials++
	if hit {
		a.hits++
	}
}
