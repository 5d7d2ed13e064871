package backend

import (
	"cmp"
	"errors"
	"fmt"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/device"
	"github.com/nearkv/nearkv/device/cpu"
	"github.com/nearkv/nearkv/device/cuda"
	"github.com/nearkv/nearkv/device/cuda/driver"
	"github.com/nearkv/nearkv/internal/host"
	"github.com/nearkv/nearkv/internal/host/nvml"
	"github.com/nearkv/nearkv/internal/step"
)

const (
	defaultMemoryUtilization = 0.9
	// Each device is near its peak at this many rows, and decoding sequences wait for all of them.
	cpuRows, gpuRows = 512, 2048
)

// Options are the flags that choose and configure a device. Zero values are their defaults.
type Options struct {
	Device            string    // auto, cpu or cuda
	CPUs              host.CPUs // pins the CPU device
	Eager             bool
	MemoryUtilization float64
	Log               *zap.Logger
}

// Backend is the hardware that was chosen, and the one device that is opened on it.
type Backend struct {
	Options
	gpu       *driver.Context // nil for the CPU
	telemetry *nvml.GPU
	device    device.Device
	host      *cpu.Host // nil unless it has experts
	second    *Backend  // may be nil
}

// Choose finds the hardware. By default that is the CPU only if the process has no GPU:
// one that will not open is an error, or a server would run many times slower unnoticed. The caller must close the result.
func Choose(o Options) (*Backend, error) {
	b := &Backend{Options: o}
	b.Log = cmp.Or(o.Log, zap.NewNop())
	auto := o.Device == "" || o.Device == "auto"
	switch {
	case !auto && o.Device != "cpu" && o.Device != "cuda":
		return nil, fmt.Errorf("--device %q is not available: use one of auto, cpu, cuda", o.Device)
	case !(o.MemoryUtilization >= 0 && o.MemoryUtilization <= 1):
		return nil, fmt.Errorf("--gpu-memory-utilization %v: use a number above 0 and at most 1", o.MemoryUtilization)
	case o.Device == "cuda" && o.CPUs != nil:
		return nil, errors.New("--device-cpus pins the CPU device, and --device is cuda: drop one of them")
	case o.Device == "cpu" || o.CPUs != nil:
		if o.MemoryUtilization != 0 {
			return nil, errors.New("--gpu-memory-utilization does not apply to the CPU device: size its pool with --device-kv-tokens")
		}
		return b, nil
	}

	var err error
	b.gpu, err = driver.Open()
	switch {
	case err == nil:
		b.Log.Info("using the CUDA device", zap.String("name", b.gpu.Name))
		b.telemetry, err = nvml.Open(b.gpu.PCIBusID, b.gpu.UUID)
		if err != nil {
			b.Log.Info("the GPU's memory, power and link will not be reported", zap.Error(err))
		}
	case !auto:
		return nil, fmt.Errorf("--device cuda: %w", err)
	case errors.Is(err, driver.ErrNoGPU) && o.MemoryUtilization != 0:
		b.Log.Warn("using the CPU device, since there is no GPU: --gpu-memory-utilization has no effect", zap.Error(err))
	case errors.Is(err, driver.ErrNoGPU):
		b.Log.Info("using the CPU device, since there is no GPU", zap.Error(err))
	default:
		return nil, fmt.Errorf("the GPU cannot be used (--device cpu runs without it): %w", err)
	}
	return b, nil
}

// Second returns the same hardware, for a second model's device. The two devices must take turns. Closing b closes it too.
func (b *Backend) Second(eager bool, log *zap.Logger) (_ *Backend, err error) {
	b.second = &Backend{Options: b.Options}
	b.second.Eager, b.second.Log = eager, log
	if b.gpu != nil {
		b.second.gpu, err = driver.Open()
	}
	return b.second, err
}

// IsGPU reports whether the device is a GPU.
func (b *Backend) IsGPU() bool { return b.gpu != nil }

// DefaultRows returns the rows in a step, unless the user says otherwise.
func (b *Backend) DefaultRows() int {
	if b.gpu != nil {
		return gpuRows
	}
	return cpuRows
}

// DefaultDType returns the format for weights that are stored in another, unless the user says otherwise.
func (b *Backend) DefaultDType(stored step.DType) step.DType {
	if b.gpu == nil || cuda.Supports(b.gpu.Info, stored) == nil {
		return stored
	}
	dtype := step.BFloat16 // it has float32's range, so nothing overflows
	if cuda.Supports(b.gpu.Info, dtype) != nil {
		dtype = step.Float16
	}
	b.Log.Warn("rounding the weights to "+dtype.String()+", since this GPU does not run the checkpoint's format", zap.Stringer("checkpoint", stored))
	return dtype
}

// Cores returns the host CPUs that the device computes on.
func (b *Backend) Cores() host.CPUs {
	if b.gpu == nil && b.CPUs == nil {
		return host.AllowedCPUs()
	}
	return b.CPUs
}

// NearGPU returns the host CPUs that are closest to the GPU, or none if the device is not one.
func (b *Backend) NearGPU() host.CPUs {
	if b.gpu == nil {
		return nil
	}
	return host.This().Near(host.This().Card(b.gpu.PCIBusID))
}

// PageBytes returns the size of one of the device's pages.
func (b *Backend) PageBytes(layout *step.Layout) int64 {
	if b.gpu != nil {
		return cuda.PageBytes(layout)
	}
	return layout.PageBytes()
}

// PoolFlag returns the flag that changes the size of the device's pool, when no number of tokens was given.
func (b *Backend) PoolFlag() string {
	if b.gpu != nil {
		return "--gpu-memory-utilization"
	}
	return "--device-kv-tokens"
}

// HostKVBytes returns the host memory that the device's pool may take, if it has
// the given number of pages, or its default size if that is 0.
func (b *Backend) HostKVBytes(layout *step.Layout, pages int, available int64) float64 {
	switch {
	case b.gpu != nil:
		return 0
	case pages == 0:
		return cpu.KVShare * float64(available)
	}
	return float64(pages) * float64(layout.PageBytes())
}

// NoRoomError says that a model's weights are larger than the device's free memory.
type NoRoomError struct{ WeightBytes, FreeBytes int64 }

func (e *NoRoomError) Error() string {
	return fmt.Sprintf("the weights take %s, which is %s more than the device has free for them", host.FormatBytes(e.WeightBytes), host.FormatBytes(e.WeightBytes-e.FreeBytes))
}

// Open starts the device, after checking that it has room for weights of the given size, and a GPU's kernels.
func (b *Backend) Open(config device.Config, weightBytes int64) (device.Device, error) {
	free, err := b.freeMemory()
	if err != nil {
		return nil, err
	}
	if weightBytes > free {
		return nil, &NoRoomError{weightBytes, free}
	}
	if b.gpu != nil {
		if err := b.checkKernels(config); err != nil {
			return nil, err
		}
	}
	return b.OpenUnchecked(config)
}

func (b *Backend) cudaOptions() cuda.Options {
	return cuda.Options{Eager: b.Eager, Log: b.Log, MemoryUtilization: cmp.Or(b.MemoryUtilization, defaultMemoryUtilization)}
}

// OpenUnchecked starts a device that will run no model.
func (b *Backend) OpenUnchecked(config device.Config) (device.Device, error) {
	if b.gpu == nil {
		return b.openCPU(config)
	}
	dev, err := cuda.Open(b.gpu, config, b.cudaOptions())
	if err != nil {
		b.gpu = nil // cuda.Open has closed it
		return nil, err
	}
	b.device = dev
	if dev.NoBLAS() != nil {
		b.Log.Warn("using nearkv's own tensor-core matmul, since cuBLAS did not load; `pip install nvidia-cublas-cu12` provides it", zap.Error(dev.NoBLAS()))
	}
	return dev, nil
}

func (b *Backend) openCPU(config device.Config) (device.Device, error) {
	isa, err := host.ChooseISA()
	if err != nil {
		return nil, err
	}
	cpus := b.CPUs
	if cpus == nil {
		cpus = host.AllowedCPUs().Cores()
	}
	dev, err := cpu.Open(config, isa, cpus, b.CPUs != nil)
	if err != nil {
		return nil, err
	}
	b.device = dev
	return dev, nil
}

// OpenHost starts the threads that run experts for the device.
func (b *Backend) OpenHost(config device.Config, cpus host.CPUs) (device.Host, error) {
	isa, err := host.ChooseISA()
	if err != nil {
		return nil, err
	}
	b.host, err = cpu.OpenHost(config, isa, cpus)
	return b.host, err
}

// GPURoom returns what a GPU has free for weights, activations and KV: within its MemoryUtilization, if that sizes the pool. It is 0 for the CPU.
func (b *Backend) GPURoom(byUtilization bool) (int64, error) {
	if b.gpu == nil {
		return 0, nil
	}
	b.gpu.Enter()
	defer b.gpu.Leave()
	free, total := b.gpu.MemInfo()
	if byUtilization {
		free -= max(cuda.Headroom(total), int64((1-b.cudaOptions().MemoryUtilization)*float64(total)))
	}
	return free, b.gpu.Err()
}

// freeMemory leaves out what a GPU must keep free, so that weights that all but fill it are refused before they load.
func (b *Backend) freeMemory() (int64, error) {
	if b.gpu == nil {
		return host.AvailableMemory()
	}
	b.gpu.Enter()
	defer b.gpu.Leave()
	free, total := b.gpu.MemInfo()
	return max(0, free-cuda.Headroom(total)), b.gpu.Err()
}

// GPUStats reads the GPU's telemetry, if there is any. Unlike the other methods, it is safe for concurrent use.
func (b *Backend) GPUStats() *step.GPUStats {
	if b.telemetry == nil {
		return nil
	}
	return new(b.telemetry.Read())
}

// Close closes the device, if one was opened, and lets go of the hardware.
func (b *Backend) Close() (err error) {
	if b.telemetry != nil {
		b.telemetry.Close()
	}
	if b.host != nil { // first: it uses the device's staging, and the device may be waiting for it
		err = b.host.Close()
	}
	switch {
	case b.device != nil:
		err = errors.Join(err, b.device.Close())
	case b.gpu != nil:
		err = errors.Join(err, b.gpu.Close())
	}
	if b.second != nil {
		err = errors.Join(err, b.second.Close())
	}
	return err
}
