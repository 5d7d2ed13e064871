package load

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/url"
	"strings"
	"time"

	dto "github.com/prometheus/client_model/go"
	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
)

const (
	scrapeTimeout = 5 * time.Second
	maxPageBytes  = 16 << 20
	deviceMetric  = "nearkv_device_info"
)

var errNotNearkv = errors.New("the page has no " + deviceMetric)

// page is one reading of a server's metrics, by name.
type page map[string]*dto.MetricFamily

// scrape reads the /metrics beside the endpoint's /v1: nearkv's, or those of a vLLM that speculates.
func (c *client) scrape(ctx context.Context) (page, error) {
	ctx, cancel := context.WithTimeout(ctx, scrapeTimeout)
	defer cancel()
	endpoint, err := url.Parse(c.cfg.BaseURL + c.cfg.Endpoint)
	if err != nil {
		return nil, err
	}
	root := *c
	root.cfg.BaseURL = endpoint.Scheme + "://" + endpoint.Host
	body, err := root.do(ctx, http.MethodGet, strings.TrimSuffix(apiPath(endpoint.EscapedPath()), "/v1")+"/metrics", nil)
	if err != nil {
		return nil, err
	}
	defer func() { _ = body.Close() }()
	text, err := io.ReadAll(io.LimitReader(body, maxPageBytes+1))
	switch {
	case err != nil:
		return nil, withoutAddresses(err)
	case len(text) > maxPageBytes:
		return nil, fmt.Errorf("the page is larger than %d MiB", maxPageBytes>>20)
	case !bytes.Contains(text, []byte(deviceMetric)) && !bytes.Contains(text, []byte(draftsMetric)): // then it need not even be Prometheus's format
		return nil, errNotNearkv
	}
	parser := expfmt.NewTextParser(model.UTF8Validation)
	families, err := parser.TextToMetricFamilies(bytes.NewReader(text))
	if err == nil && families[deviceMetric] == nil && families[draftsMetric] == nil {
		err = errNotNearkv
	}
	return families, err
}

// otherServer reports whether a failed scrape shows that there is no page of
// nearkv's, rather than one that could not be read.
func otherServer(err error) bool {
	r, refused := errors.AsType[refusal](err)
	barred := r.status == http.StatusUnauthorized || r.status == http.StatusForbidden || r.status == http.StatusTooManyRequests
	return errors.Is(err, errNotNearkv) || refused && r.status < http.StatusInternalServerError && !barred
}

// value returns a metric's value at a place or else in a state, or at "" if it has neither label.
// It is nil if there is none, or none that JSON can hold.
func (p page) value(name, place string) *float64 {
	for _, m := range p[name].GetMetric() {
		x := m.GetGauge().GetValue() + m.GetCounter().GetValue() + m.GetUntyped().GetValue() // it is one of them
		if cmp.Or(label(m, "place"), label(m, "state")) == place && !math.IsNaN(x) && !math.IsInf(x, 0) {
			return &x
		}
	}
	return nil
}

// labels returns a label's value in each of a metric's series.
func (p page) labels(name, key string) (values []string) {
	for _, m := range p[name].GetMetric() {
		values = append(values, label(m, key))
	}
	return values
}

func label(m *dto.Metric, key string) string {
	for _, pair := range m.GetLabel() {
		if pair.GetName() == key {
			return pair.GetValue()
		}
	}
	return ""
}
