package controller

import (
	"math"
	"math/bits"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

// costs is the cost model: what each unit of work takes, and how they overlap.
type costs struct {
	setup               *step.Setup
	device              filter
	workers, links      []filter
	stalls              []stall
	vacant              []bool                    // [worker]: it has left, and its costs are those that it last had
	quietLinks          [][step.LinkUnits]float64 // as calibrated
	expertShares        []float64                 // [dense unit]: as calibrated; nil unless the host has experts
	units               []float64                 // scratch
	rowBytes, pageBytes float64                   // in a mean layer: what an offloaded row sends and gets back, and a page
}

func newCosts(setup *step.Setup, table step.Costs) *costs {
	c := &costs{setup: setup, device: newFilter(table.Device), units: make([]float64, len(table.Device))}
	c.expertShares = table.Experts
	c.rowBytes, c.pageBytes = setup.Layout.Mean((*step.Shape).RowBytes), 2*setup.Layout.Mean((*step.Shape).PageElems)
	for i := range table.Workers {
		c.setWorker(i, table.Workers[i], table.Links[i])
	}
	return c
}

// setWorker starts anew on a worker, which may be one more than there are.
func (c *costs) setWorker(w int, worker, link []float64) {
	if w == len(c.workers) {
		c.workers, c.links = append(c.workers, filter{}), append(c.links, filter{})
		c.stalls, c.vacant = append(c.stalls, stall{}), append(c.vacant, false)
		c.quietLinks = append(c.quietLinks, [step.LinkUnits]float64{})
	}
	c.workers[w], c.links[w] = newFilter(worker), newFilter(link)
	c.stalls[w], c.vacant[w] = stall{}, false
	c.quietLinks[w] = [step.LinkUnits]float64(link)
}

// knots returns the dense unit below a number of rows, and its weight and the next one's.
func (c *costs) knots(rows float64) (unit int, low, high float64) {
	if rows <= 1 {
		return step.DeviceDense, math.Ceil(rows), 0
	}
	knot := min(bits.Len(uint(int(rows)))-1, len(c.units)-step.DeviceDense-2)
	high = rows/float64(int(1)<<knot) - 1
	if high > 1 {
		return step.DeviceDense + knot, 0, (high + 1) / 2
	}
	return step.DeviceDense + knot, 1 - high, high
}

// dense returns the time of every layer's dense operations.
func (c *costs) dense(rows float64) float64 {
	unit, low, high := c.knots(rows)
	return low*c.device.costs[unit] + high*c.device.costs[unit+1]
}

// experts returns the part of that time which is the host's experts, and the part of this in which they have the workers' cores and memory.
// Streaming them takes about as long as the cores do for the most rows that are not streamed.
func (c *costs) experts(rows float64) (all, onCores float64) {
	if c.expertShares == nil {
		return 0, 0
	}
	streamed, like := c.setup.StreamsExperts(int(rows)), rows
	if streamed {
		like = float64(c.setup.StreamExpertsFrom - 1)
	}
	unit, _, _ := c.knots(like)
	all = min(c.dense(rows), c.expertShares[unit-step.DeviceDense]*c.dense(like))
	if streamed || !c.setup.ExpertsShareCores {
		return all, 0
	}
	return all, all
}

func (c *costs) layers() float64 { return float64(c.setup.Layout.Layers()) }

func (c *costs) head(sampled float64) float64 {
	return c.setup.HeadShare*c.dense(sampled) + sampled*c.device.costs[step.DeviceSample]
}

// attention returns the time that a worker and its link take for a share, over all layers.
func (c *costs) attention(worker int, s *share) (busy, link float64) {
	if s.rows == 0 {
		return 0, 0
	}
	w, l := c.workers[worker].costs, c.links[worker].costs
	return c.layers() * (w[step.WorkerCall] + s.Tokens*w[step.WorkerToken] + s.Pairs*w[step.WorkerPair]),
		c.layers() * (c.stalls[worker].perCall + l[step.LinkCall] + s.rows*c.rowBytes*l[step.LinkByte])
}

// copying returns the time that a worker and its link take for some pages of every layer.
func (c *costs) copying(worker int, pages float64) float64 {
	return c.layers() * pages * max(c.workers[worker].costs[step.WorkerPage], c.pageBytes*c.links[worker].costs[step.LinkByte])
}

// handOff returns the device's own time, over all layers, to send some rows to one worker and to merge its answer.
func (c *costs) handOff(rows float64) float64 {
	return c.layers() * (c.device.costs[step.DeviceHandOff] + rows*c.rowBytes*c.device.costs[step.DeviceHandOffByte])
}

// crossing returns the device's own time for some pages of every layer, in so many copies.
func (c *costs) crossing(pages, copies float64) float64 {
	return c.layers() * (pages*c.device.costs[step.DevicePage] + copies*c.device.costs[step.DeviceCopy])
}

// parts is a load's times, over all layers.
type parts struct {
	dense, own, away [step.SubBatches]float64 // away: from a sub-batch's export until its slowest worker has answered
	experts, onCores [step.SubBatches]float64 // parts of dense, as costs.experts returns them
	busiest          float64                  // of the workers
	heads            float64
	queued           bool // the device waits for copies that are behind the second sub-batch's attention
}

func (p *parts) device() float64 { return p.heads + p.dense[0] + p.own[0] + p.dense[1] + p.own[1] }

// contention returns the share of the device's time for which a worker attends.
func (c *costs) contention(p *parts, strategy step.Strategy) float64 {
	switch {
	case p.away[0]+p.away[1] == 0:
		return 0
	case strategy == step.Delayed:
		return min(1, (p.away[0]+p.away[1]/c.layers())/(p.heads+p.dense[0]+p.own[0]))
	}
	return min(1, (p.away[0]+p.away[1])/p.device())
}

func (c *costs) split(l *load) (p parts) {
	d := c.device.costs
	for i := range l.subBatches {
		if sub := &l.subBatches[i]; sub.rows > 0 {
			p.dense[i], p.own[i] = c.dense(sub.rows), c.layers()*(sub.Tokens*d[step.DeviceToken]+sub.Pairs*d[step.DevicePair])
			p.heads += c.head(sub.sampled)
			p.experts[i], p.onCores[i] = c.experts(sub.rows)
		}
	}
	p.own[0] += c.crossing(0, l.copyCount())
	for w, pages := range l.pages {
		total := c.copying(w, pages)
		p.own[0] += c.crossing(pages, 0)
		for i := range l.subBatches {
			if busy, link := c.attention(w, &l.subBatches[i].workers[w]); busy > 0 {
				p.dense[i] += c.handOff(l.subBatches[i].workers[w].rows)
				p.away[i] = max(p.away[i], busy+link)
				total += busy
			}
		}
		p.busiest = max(p.busiest, total)
		p.queued = p.queued || pages > 0 && l.subBatches[1].workers[w].rows > 0
	}
	return p
}

// predict returns the seconds that a step takes. With Delayed, that is one pass,
// in which the second sub-batch advances by a layer.
func (c *costs) predict(l *load, strategy step.Strategy) float64 {
	p := c.split(l)
	return c.combine(l, &p, strategy)
}

// combine is predict, for a load that has been split.
func (c *costs) combine(l *load, p *parts, strategy step.Strategy) float64 {
	slow := c.device.slowdown(c.contention(p, strategy))
	heads, busy, onCores := slow*p.heads, slow*(p.device()-p.heads), p.onCores[0]+p.onCores[1]
	switch {
	case strategy == step.Delayed && l.subBatches[1].rows > 0:
		delayed := c.dense(l.subBatches[0].rows+l.subBatches[1].rows) - c.dense(l.subBatches[0].rows) + p.own[1] + c.head(l.subBatches[1].sampled)
		pass := slow*(c.head(l.subBatches[0].sampled)+p.dense[0]+delayed/c.layers()) + max(slow*p.own[0], p.away[0])
		if c.setup.SharedCores || p.queued || onCores > 0 {
			return pass + p.away[1]/c.layers()
		}
		return max(pass, p.away[1]/c.layers()/float64(max(1, c.setup.DelayDepth)))
	case c.setup.SharedCores:
		return heads + busy + max(p.away[0]+p.away[1], p.busiest)
	case strategy == step.Serial:
		return heads + max(busy+p.away[0], p.busiest+onCores)
	}
	if c.expertShares == nil {
		return heads + p.overlapped(slow)
	}
	// What attention one layer has no room to hide, another cannot hide for it.
	share := float64(c.setup.HostExpertLayers) / c.layers()
	with, without := p.ofLayers(share), p.ofLayers(1-share)
	with.onCores = p.onCores
	for i, seconds := range p.experts {
		with.dense[i] += seconds
	}
	return heads + with.overlapped(slow) + without.overlapped(slow)
}

// ofLayers returns the times of a share of the layers, without the host's experts.
func (p *parts) ofLayers(share float64) (some parts) {
	for i := range p.dense {
		some.dense[i], some.own[i], some.away[i] = share*(p.dense[i]-p.experts[i]), share*p.own[i], share*p.away[i]
	}
	some.busiest = share * p.busiest
	return some
}

// overlapped returns the layers' time. Each sub-batch is a cycle through the device and its workers, and the slowest
// cycle or resource sets the pace. Experts on the workers' cores wait for the other sub-batch's attention, and so are part of its cycle.
func (p *parts) overlapped(slow float64) float64 {
	return max(slow*(p.device()-p.heads), p.busiest+p.onCores[0]+p.onCores[1], slow*p.dense[0]+p.away[0]+p.onCores[1], slow*p.dense[1]+p.away[1]+p.onCores[0])
}

// observe corrects the costs from what a step of this load took.
func (c *costs) observe(l *load, strategy step.Strategy, report *step.Report) {
	for w := range report.Workers {
		c.observeWorker(w, &report.Workers[w], report.Elapsed)
	}
	if report.Drained || strategy == step.Delayed && report.Joins > 1 {
		return // the device ran more than the load says
	}
	clear(c.units)
	addDense := func(rows, times float64) {
		unit, low, high := c.knots(rows)
		c.units[unit] += times * low
		c.units[unit+1] += times * high
	}
	for i := range l.subBatches {
		sub := &l.subBatches[i]
		if i > 0 && strategy == step.Delayed {
			addDense(l.subBatches[0].rows+sub.rows, float64(report.Joins)/c.layers())
			addDense(l.subBatches[0].rows, -float64(report.Joins)/c.layers())
			continue
		}
		addDense(sub.rows, 1)
		addDense(sub.sampled, c.setup.HeadShare)
		c.units[step.DeviceSample] += sub.sampled
		c.units[step.DeviceToken] += c.layers() * sub.Tokens
		c.units[step.DevicePair] += c.layers() * sub.Pairs
		for _, s := range sub.workers {
			c.units[step.DeviceHandOff] += c.layers() * min(1, s.rows)
			c.units[step.DeviceHandOffByte] += c.layers() * s.rows * c.rowBytes
		}
	}
	c.units[step.DeviceCopy] = c.layers() * l.copyCount()
	for _, pages := range l.pages {
		c.units[step.DevicePage] += c.layers() * pages
	}
	p := c.split(l)
	c.device.observe(c.units, c.contention(&p, strategy), (report.Elapsed - report.Waited).Seconds())
	if strategy == step.Asymmetric && !c.setup.SharedCores {
		c.observeHidden(l, c.contention(&p, strategy), report)
	}
	c.smoothDense()
}

// observeHidden times the device's attention by itself, which a step's total cannot tell from its dense
// layers. If one sub-batch waits for one worker at nearly every layer, it is the part of the worker's time that was no wait.
func (c *costs) observeHidden(l *load, contention float64, report *step.Report) {
	if l.subBatches[1].rows > 0 || slices.Max(l.pages) > 0 {
		return
	}
	for _, w := range report.Workers {
		hidden := w.Attending + w.Link - report.Waited
		if 4*w.LinkCalls < 3*w.Calls || hidden <= report.Waited/2 { // a small difference is mostly noise
			continue
		}
		clear(c.units)
		c.units[step.DeviceToken], c.units[step.DevicePair] = c.layers()*l.subBatches[0].Tokens, c.layers()*l.subBatches[0].Pairs
		c.device.observe(c.units, contention, hidden.Seconds())
		return
	}
}

// smoothDense holds the dense costs to what any device does: twice the rows take from once to twice the time.
// A size that is priced too high would otherwise never be chosen, and so never be corrected.
func (c *costs) smoothDense() {
	for unit := step.DeviceDense + 1; unit < len(c.device.costs); unit++ {
		c.device.bound(unit-1, unit, 1, 2)
	}
}
