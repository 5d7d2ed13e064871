package server

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"net/http"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/model/checkpoint"
	"github.com/nearkv/nearkv/scheduler"
	"github.com/nearkv/nearkv/server/chat"
	"github.com/nearkv/nearkv/server/core"
	"github.com/nearkv/nearkv/server/dialect"
	"github.com/nearkv/nearkv/server/metrics"
	"github.com/nearkv/nearkv/server/web"
)

// timeouts are the limits in time that docs/api.md states.
type timeouts struct {
	header   time.Duration // to send a request's headers
	read     time.Duration // to send a whole request
	idle     time.Duration // between requests on a connection
	stall    time.Duration // for a blocked write to proceed
	silence  time.Duration // before a stream is sent something that keeps it alive
	drain    time.Duration // for running requests to finish at shutdown
	farewell time.Duration // after that, for their clients to be told
}

var defaultTimeouts = timeouts{
	header: 10 * time.Second, read: 2 * time.Minute, idle: 2 * time.Minute,
	stall: 30 * time.Second, silence: 10 * time.Second, drain: 30 * time.Second, farewell: time.Second,
}

// Server serves one engine over HTTP.
type Server struct {
	*settings
	engine   step.Service
	service  *dialect.Service
	metrics  *metrics.Metrics
	listener net.Listener
	timeouts timeouts
}

// New loads the model's tokenizer and chat template, and binds the port, which
// stays bound until Serve returns. A model without a tokenizer is served with
// token ids only, and one without a working template is served without chat.
func New(config Config, engine *scheduler.Engine) (*Server, error) {
	return newServer(config, engine.Service())
}

func newServer(config Config, engine step.Service) (*Server, error) {
	settings, err := config.parse()
	if err != nil {
		return nil, err
	}
	s := &Server{settings: settings, engine: engine, timeouts: defaultTimeouts}
	s.timeouts.drain = cmp.Or(config.ShutdownTimeout, s.timeouts.drain)
	if config.SSEKeepAliveInterval > 0 { // a longer one would lose the agents that the default keeps
		s.timeouts.silence = min(s.timeouts.silence, config.SSEKeepAliveInterval)
	}
	s.service = &dialect.Service{Log: s.log, LogRequests: config.EnableLogRequests, LogOutputs: config.EnableLogOutputs, TemplateVariables: s.variables}
	s.service.RefusesPriority = config.SchedulingPolicy == "fcfs"
	for _, name := range slices.Concat([]string{cmp.Or(config.ServedModelName, engine.Model().Name)}, config.ModelAliases) {
		s.service.Names = append(s.service.Names, strings.ToValidUTF8(name, "\uFFFD"))
	}
	s.metrics = metrics.New(engine, s.service.Name())
	s.options.Observer = s.metrics
	s.service.Model, err = core.Load(engine, s.options)
	if err != nil {
		return nil, err
	}
	s.metrics.WatchTokenCache(s.service.Model.TokenCacheStats)
	s.describe(s.service.Model)

	s.listener, err = listen(config)
	if err != nil {
		return nil, err
	}
	if len(s.keys) == 0 && !s.onLoopback() {
		s.log.Warn("anyone who can reach this port can use the model: set --api-key", zap.Stringer("address", s.listener.Addr()))
	}
	return s, nil
}

func (s *Server) onLoopback() bool { return s.listener.Addr().(*net.TCPAddr).IP.IsLoopback() }

// describe logs what the model's own files have decided.
func (s *Server) describe(model *core.Model) {
	switch err := model.TemplateErr(); {
	case !model.HasTokenizer():
		s.log.Info("the model has no tokenizer.json: prompts and answers are token ids")
	case errors.Is(err, chat.ErrNoTemplate):
		s.log.Info("the model has no chat template: serving completions only; --chat-template gives it one")
	case err != nil:
		s.log.Warn("the chat template did not load: serving completions only", zap.Error(err))
	default:
		s.log.Info("chat", zap.Stringer("tool_calls", model.Style().Format), zap.Bool("reasoning", model.Style().Thinks()))
	}
	if defaults := model.Defaults(); !reflect.DeepEqual(defaults, checkpoint.NeutralSampling) {
		s.log.Info("sampling defaults, from generation_config.json or --override-generation-config; --generation-config vllm ignores the file", zap.Any("defaults", defaults))
	}
}

// URL returns the address at which this host reaches the server, such as
// http://127.0.0.1:8000.
func (s *Server) URL() string {
	url := localURL(*s.listener.Addr().(*net.TCPAddr))
	if s.tls != nil {
		return "https" + strings.TrimPrefix(url, "http")
	}
	return url
}

func localURL(addr net.TCPAddr) string {
	if addr.IP.IsUnspecified() {
		addr.IP = net.IPv4(127, 0, 0, 1)
	}
	return "http://" + strings.ReplaceAll(addr.String(), "%", "%25")
}

// Serve answers requests until ctx ends. It then stops accepting, gives running
// requests Config.ShutdownTimeout to finish, ends the rest with an error, and returns nil.
// Keep the engine running until it returns. Call it once.
func (s *Server) Serve(ctx context.Context) error {
	requests, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(nil)
	s.service.KeepAlive = s.timeouts.silence
	var connections sync.WaitGroup
	server := &http.Server{
		Handler:           web.DropStalled(s.guardOrigins(s.routes()), s.timeouts.stall),
		ReadHeaderTimeout: s.timeouts.header,
		ReadTimeout:       s.timeouts.read,
		IdleTimeout:       s.timeouts.idle,
		ErrorLog:          zap.NewStdLog(s.log),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ConnState: func(_ net.Conn, state http.ConnState) {
			switch state {
			case http.StateNew:
				connections.Add(1)
			case http.StateClosed:
				connections.Done()
			}
		},
	}
	listener := s.listener
	if s.tls != nil {
		listener = tls.NewListener(listener, s.tls)
	}
	accepting, stopAccepting := context.WithCancel(ctx)
	served := make(chan error, 1)
	go func() {
		served <- server.Serve(listener)
		stopAccepting()
	}()
	<-accepting.Done()

	if !shutDown(server, s.timeouts.drain) {
		s.log.Warn("ending the requests that outlasted the shutdown", zap.Duration("waited", s.timeouts.drain))
		abort(step.Refuse(step.RefusedUnavailable, "the server is shutting down"))
		shutDown(server, s.timeouts.farewell)
		_ = server.Close() // it reports only on the listener, which is closed already
	}
	err := <-served
	connections.Wait()
	if errors.Is(err, http.ErrServerClosed) {
		return nil
	}
	return fmt.Errorf("accept connections: %w", err)
}

// shutDown stops accepting, and reports whether every request ended in time.
func shutDown(server *http.Server, limit time.Duration) bool {
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	defer cancel()
	return !errors.Is(server.Shutdown(ctx), context.DeadlineExceeded)
}
