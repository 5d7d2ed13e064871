package driver

import (
	"errors"
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// Context is one GPU and everything made on it. One goroutine may use it at a time.
// Except for Err and Close, its methods must be called between Enter and Leave.
type Context struct {
	Info

	cu      cudaAPI
	frame   *frame // nil once closed
	device  device
	context context
	depth   int // of nested Enters
	err     error

	// What Close releases.
	capturing []Stream
	graphs    map[Graph]bool
	blases    []*BLAS
	events    []Event
	streams   []Stream
	modules   []Module
	buffers   map[Ptr]bool
	pinned    []region // in order of address
	mappings  [][]byte

	kernels map[Function]string // names, for errors
	log     *launchLog
}

var errClosed = errors.New("the CUDA context is closed")

// Enter locks the goroutine to its thread and makes the context current there.
// Calls nest. They nest with those of another Context, which is the same primary context, only until the first Leave that ends either's.
func (c *Context) Enter() {
	c.depth++
	if c.depth == 1 {
		runtime.LockOSThread()
		if c.frame != nil {
			c.check(c.cu.CtxSetCurrent.Call(c.context))
		}
	}
}

// Leave undoes Enter.
func (c *Context) Leave() {
	if c.depth == 0 {
		panic("driver: Leave without Enter")
	}
	c.depth--
	if c.depth == 0 {
		if c.frame != nil {
			c.check(c.cu.CtxSetCurrent.Call(0))
		}
		runtime.UnlockOSThread()
	}
}

// Err returns the first failure of a method that has no error result. After one,
// such methods do nothing and return zero, and the others return this error.
func (c *Context) Err() error { return c.err }

// ready reports whether a method may go on to call the driver.
func (c *Context) ready() bool {
	if c.depth == 0 {
		panic("driver: a call outside Enter and Leave")
	}
	return c.err == nil
}

// check keeps a call's failure for Err, and reports whether it succeeded.
func (c *Context) check(s status) bool {
	if s.failed() && c.err == nil {
		c.err = c.errorOf(s)
	}
	return !s.failed()
}

func (c *Context) fail(err error) {
	if c.err == nil {
		c.err = err
	}
}

// errorOf describes a failed call in the driver's words, if it has any: a stub has none.
func (c *Context) errorOf(s status) error {
	words := func(get fn2[result, ref[*byte]]) string {
		c.frame.message = nil
		if get.code == 0 || get.Call(s.code, refTo(&c.frame.message)).failed() {
			return ""
		}
		return unix.BytePtrToString(c.frame.message)
	}
	if name := words(c.cu.GetErrorName); name != "" {
		return fmt.Errorf("%s: %s (%d), %s", s.symbol, name, s.code, words(c.cu.GetErrorString))
	}
	return fmt.Errorf("%s: CUDA error %d", s.symbol, s.code)
}

// Close waits for all queued work, and then releases everything that the context
// made, whatever has failed. It returns Err, or else its own first failure.
// Closing again does nothing.
func (c *Context) Close() error {
	if c.frame == nil {
		return nil
	}
	c.Enter()
	defer c.Leave()
	for len(c.capturing) > 0 { // the driver refuses to synchronise during a capture
		_, err := c.EndCapture(c.capturing[0])
		c.fail(err)
	}
	c.check(c.cu.CtxSynchronize.Call())
	for g := range c.graphs {
		c.check(c.cu.GraphExecDestroy.Call(g))
	}
	for _, b := range c.blases {
		c.fail(blasError(b.api.Destroy.Call(b.handle)))
	}
	for _, e := range c.events {
		c.check(c.cu.EventDestroy.Call(e))
	}
	for _, s := range c.streams {
		c.check(c.cu.StreamDestroy.Call(s))
	}
	for _, m := range c.modules {
		c.check(c.cu.ModuleUnload.Call(m))
	}
	for p := range c.buffers {
		c.check(c.cu.MemFree.Call(p))
	}
	for _, r := range c.pinned {
		if r.registered {
			c.check(c.cu.MemHostUnregister.Call(address(r.start)))
		} else {
			c.check(c.cu.MemFreeHost.Call(address(r.start)))
		}
	}
	c.check(c.cu.CtxSetCurrent.Call(0))
	c.check(c.cu.PrimaryCtxRelease.Call(c.device))
	c.fail(c.unmap())
	err := c.err
	c.fail(errClosed)
	return err
}

func (c *Context) unmap() (err error) {
	for _, memory := range c.mappings {
		err = errors.Join(err, unix.Munmap(memory))
	}
	c.frame, c.mappings = nil, nil
	return err
}
