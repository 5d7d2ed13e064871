package core

import (
	"slices"

	"github.com/nearkv/nearkv/internal/step"
)

const (
	// A sequence stays where it was put for this many steps, unless it is evicted or offload ends. It
	// does not leave the device with fewer tokens than that still to generate.
	restSteps = 32
	// slack is how far the number of sequences on workers may be from the quota before any
	// moves, as a share of the smaller side.
	slack = 0.15
	// maxMoves bounds how much a step's moves delay its rows. A large step may send one sequence to workers
	// for every rowsPerMove. Returning as fast would empty the workers whenever the quota briefly falls.
	maxMoves, rowsPerMove = 8, 128
)

// balancer chooses which sequences move: off workers that have to be emptied,
// and, without a fixed ratio, between the device and the workers.
type balancer struct {
	*placement
	queue *queue
	mover *mover

	// These hold for one step.
	returning bool // a sequence is waiting for room on the device, and has it before any newcomer
	freeing   int  // device pages that the moves will free
	owed      int  // device pages that are kept for resident pages, and not yet taken
}

// onDevice returns the number of running sequences that are not offloaded.
func (b *balancer) onDevice() int { return b.queue.totals.sequences - b.offloaded }

// moves returns about how many sequences the step moves so far.
func (b *balancer) moves() int { return len(b.draft.Moves) / len(b.config.Layout.Groups) }

// mayLeave reports whether a sequence is one that the controller would have on a worker.
func (b *balancer) mayLeave(s *Sequence) bool { return s.flex || !b.draft.advice.Quota.FlexOnly }

// balance starts a step's moves, which bring the number of sequences on workers toward the quota.
func (b *balancer) balance() {
	b.returning = false
	b.freeing = 0
	b.owed = b.residents.owed()
	b.evacuate()
	b.makeRoomToDraft()
	if b.draft.advisor == nil || b.config.Mode == ByRatio {
		return
	}
	quota, queued := b.draft.advice.Quota, len(b.queue.waiting) > 0
	if b.config.Mode == ByOverflow {
		if !queued { // or else newcomers take the room
			b.bringBack(0)
		}
		return
	}
	margin := slack * float64(min(quota.Sequences, b.draft.advice.Demand.Sequences-quota.Sequences))
	deviceIsShort := !queued && quota.Sequences > b.onDevice() // it is the scarce side, and nobody else will fill it
	if float64(b.offloaded-quota.Sequences) > margin || deviceIsShort {
		b.bringBack(quota.Sequences)
	}
	if b.owed > b.pools.at[step.Device].Room() && b.moves() == 0 {
		b.sendOut(b.offloaded + 1)
	}
	// Newcomers fill the workers without a move, if they can start and all of them may.
	newcomersFill := queued && len(b.queue.running) < b.config.MaxSeqs && !quota.FlexOnly
	if !newcomersFill && float64(quota.Sequences-b.offloaded) > margin {
		b.sendOut(quota.Sequences)
	}
}

// rested reports whether a sequence may move, other than to make room.
func (b *balancer) rested(s *Sequence) bool {
	offloadEnds := b.config.Mode == ByQuota && b.draft.advice.Quota.Sequences == 0
	return b.draft.takes(s) && s.decoding() && (offloadEnds || b.draft.number-s.movedAt >= restSteps)
}

// bringBack moves sequences to the device, first first, until only so many are left on workers. It leaves
// a page for every sequence there to grow into, or one of them would be sent out again at once.
func (b *balancer) bringBack(left int) {
	for _, s := range b.queue.running {
		if b.offloaded <= left || b.moves() >= maxMoves {
			return
		}
		if !s.offloaded || !b.rested(s) || b.footprint(s) >= b.pools.at[step.Device].Pages() || b.mover.duplicates(s, OnWorkers, OnDevice) {
			continue
		}
		if b.roomToMove(s, OnWorkers, step.Device)+s.residentPages() <= b.onDevice()*len(b.config.Layout.Groups)+b.owed {
			b.returning = true
			return
		}
		if b.draft.ahead {
			b.returning = true
			b.draft.awaited = true
			return
		}
		b.mover.start(s, OnWorkers, step.Device)
	}
}

// sendOut moves sequences to workers, last first, until so many are there.
func (b *balancer) sendOut(wanted int) {
	for _, s := range slices.Backward(b.queue.running) {
		if b.offloaded >= wanted || b.moves() >= max(maxMoves, len(b.queue.running)/rowsPerMove) || b.draft.awaited {
			return
		}
		if !s.offloaded && b.mayLeave(s) && b.rested(s) && s.limit-len(s.tokens) >= restSteps && !b.mover.duplicates(s, OnDevice, OnWorkers) {
			b.moveOut(s)
		}
	}
}

// swapOut starts to move a sequence that has to make room, and reports whether it did. None does while the quota is 0.
func (b *balancer) swapOut(s *Sequence) bool {
	mode := b.config.Mode
	allowed := mode == ByOverflow || mode == ByQuota && b.draft.advice.Quota.Sequences > 0 && b.mayLeave(s)
	return allowed && b.moveOut(s)
}

// moveOut starts to move a sequence that is all on the device, if that beats recomputing it.
func (b *balancer) moveOut(s *Sequence) bool {
	if b.draft.advisor == nil || s.offloaded || len(s.spans) == 0 || !s.decoding() {
		return false
	}
	worker := b.destination(s, OnDevice)
	if worker == step.Device || !b.draft.advisor.Swaps(int(s.heldPages)/len(b.config.Layout.Groups), worker) {
		return false
	}
	if b.draft.ahead {
		b.draft.awaited = true
		return false
	}
	b.mover.start(s, OnDevice, worker)
	for held := range s.pagesOn(OnDevice) {
		if s.moving != nil && b.pools.at[step.Device].Refs(held.page) == 1 {
			b.freeing++
		}
	}
	return true
}

// tierFor places a newcomer.
func (b *balancer) tierFor(s *Sequence, h *hit) Tier {
	fitsDevice := b.hasRoom(s, h, OnDevice)
	if b.draft.advisor == nil || b.config.Mode == ByOverflow || b.footprint(s) > b.pools.at[step.Device].Pages() {
		if fitsDevice {
			return OnDevice
		}
		return Anywhere
	}
	quota := b.draft.advice.Quota.Sequences
	leavesRoom := b.owed == 0 || b.offloaded == 0 || b.footprint(s)+b.owed <= b.pools.at[step.Device].Room()
	toDevice := fitsDevice && !b.returning && leavesRoom
	toWorkers := b.offloaded < quota && b.mayLeave(s) && b.hasRoom(s, h, OnWorkers)
	switch {
	case toDevice && b.cache.mostlyOn(s, h, OnDevice):
		return OnDevice
	case toWorkers && (!toDevice || b.onDevice() >= b.draft.advice.Demand.Sequences-quota || b.cache.mostlyOn(s, h, OnWorkers)):
		return OnWorkers
	case toDevice:
		return OnDevice
	}
	return nowhere
}

// makeRoomToDraft is for a sequence that has outgrown the device, and fills it so that it can have no resident pages.
// Its last pages there move to a worker.
func (b *balancer) makeRoomToDraft() {
	s := b.residents.cramped
	b.residents.cramped = nil
	if s == nil || !s.runs || s.ended || b.draft.ahead || !b.draft.takes(s) {
		return
	}
	groups, device := len(b.config.Layout.Groups), b.pools.at[step.Device]
	lacking := b.residents.wanted(s) + b.onDevice()*groups - device.Room()
	var own, end int
	for held := range s.pagesOn(OnDevice) {
		if device.Refs(held.page) == 1 {
			own, end = own+1, max(end, held.index+1)
		}
	}
	each := (lacking + groups - 1) / groups
	worker := b.bestWorker(func(place step.Place) (offer, bool) {
		room := b.pools.at[place].Room() - s.pagesFrom(end-each, OnDevice)
		return offer{related: s.holds(only(place)), pages: lacking, room: room}, room > 0 && !b.empties(place)
	})
	if lacking > 0 && lacking <= own && worker != step.Device {
		b.mover.startAt(s, max(0, end-each)*step.PageTokens, OnDevice, worker)
	}
}

// evacuate moves sequences off the places that have to be emptied: to another worker, or else to the device.
// One that fits nowhere goes on where it is. A step takes about a stripe, so that the others are not held up.
func (b *balancer) evacuate() {
	var needed bool
	for place, pool := range b.pools.at {
		needed = needed || b.empties(step.Place(place)) && pool.Active() > 0
	}
	if !needed {
		return
	}
	var pages int
	for _, s := range b.queue.running {
		i := slices.IndexFunc(s.spans, func(span step.Span) bool { return b.empties(span.Place) })
		if i < 0 || !b.draft.takes(s) || pages >= stripePages {
			continue
		}
		from, to := only(s.spans[i].Place), step.Device
		if b.config.Relays {
			to = b.destination(s, from)
		}
		if b.roomToMove(s, from, to) >= 0 && !b.mover.duplicates(s, from, Anywhere) {
			if b.draft.ahead {
				b.draft.awaited = true
				return
			}
			pages += len(s.spans[i].Pages)
			b.mover.start(s, from, to)
		}
	}
}
