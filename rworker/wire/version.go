package wire

import (
	"cmp"
	"fmt"
)

// Version is the version of worker.proto that this build speaks. It rises
// with any change that an older end would misread.
const Version = 3

// VersionError is the refusal, by either end, of a peer with another version of the contract.
type VersionError struct{ Scheduler, Worker uint32 }

func (e VersionError) Error() string {
	older := "worker"
	if e.Scheduler < e.Worker {
		older = "scheduler"
	}
	return fmt.Sprintf("the scheduler speaks version %d of the worker contract, and the worker version %d: upgrade the %s, so that both run the same nearkv",
		e.Scheduler, e.Worker, older)
}

// CheckWorkerVersion takes the version in a worker's answer, which the first workers left out.
func CheckWorkerVersion(version uint32) error {
	if worker := cmp.Or(version, 1); worker != Version {
		return VersionError{Scheduler: Version, Worker: worker}
	}
	return nil
}
