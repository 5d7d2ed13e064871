package drafter

import (
	"math/bits"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/pipeline/executor"
)

const (
	// Catching up holds a step back for about as long as readingPasses do. Fewer rows than leastReadingRows would read the weights too often.
	readingPasses, leastReadingRows = 8, 64

	// A scale follows about so many passes.
	scaleMemory = 16
	// In each step without a draft, drafting is taken to be cheaper by one part in patience, up to mostDiscount.
	// Otherwise a time that was measured while the machine was busy would never be measured again.
	patience, mostDiscount = 4096, 0.5
)

// costs is the draft model's calibration, scaled to the times that its passes have taken since.
type costs struct {
	calibrated        step.ProposerCosts
	drafting, reading float64 // the scales
	discount          float64
}

func newCosts(setup *step.Setup, table step.Costs) costs {
	const fewRows = 3 // as a power of two
	rates, _ := executor.Rates(table)
	dense, layers := rates.Dense, float64(setup.Layout.Layers())
	most := bits.Len(uint(setup.MaxRows)) - 1
	few := max(1, min(fewRows, most))
	one := dense[0] * (1 + setup.HeadShare)
	row := min(one/2, max(0, dense[few]*(1+setup.HeadShare)-one)/float64(int(1)<<few-1))
	return costs{
		calibrated: step.ProposerCosts{Pass: one - row, Row: row, Token: rates.Token * layers, ReadRow: dense[most] / float64(int(1)<<most), Pair: rates.Pair * layers},
		drafting:   1, reading: 1,
	}
}

// forStep is called once for each step of the served model.
func (c *costs) forStep() step.ProposerCosts {
	c.discount = min(mostDiscount, c.discount+1.0/patience)
	p, drafting := &c.calibrated, c.drafting*(1-c.discount)
	return step.ProposerCosts{Pass: p.Pass * drafting, Row: p.Row * drafting, Token: p.Token * drafting, ReadRow: p.ReadRow * c.reading, Pair: p.Pair * c.reading}
}

// readingRows returns the rows that a pass may spend on catching up.
func (c *costs) readingRows() int {
	return max(leastReadingRows, int(readingPasses*c.calibrated.Pass/c.calibrated.ReadRow))
}

// observe learns from a pass, about whichever kind of work took most of it.
func (c *costs) observe(chunks []step.Chunk, seconds float64) {
	p := &c.calibrated
	drafting, reading := p.Pass, 0.0
	for i := range chunks {
		rows, context := float64(len(chunks[i].Tokens)), float64(chunks[i].Position)
		if chunks[i].Decodes {
			drafting += p.Row + p.Token*context
		} else {
			reading += rows * (p.ReadRow + p.Pair*(context+rows/2))
		}
	}
	// One pass that was held up must not end drafting.
	miss := min(2, seconds/(drafting*c.drafting+reading*c.reading)) - 1
	if reading > drafting {
		c.reading *= 1 + miss/scaleMemory
		return
	}
	c.drafting *= 1 + miss*max(1.0/scaleMemory, c.discount)
	c.discount = 0
}
