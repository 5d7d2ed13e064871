package rworker

import (
	"errors"
	"fmt"
	"slices"

	"github.com/nearkv/nearkv/internal/step"
	"github.com/nearkv/nearkv/kernels/attend"
	workerv1 "github.com/nearkv/nearkv/proto/nearkv/worker/v1"
	"github.com/nearkv/nearkv/rworker/wire"
)

// table is one of a lease's page tables. Its queries share one array of spans and
// one of pages: with arrays of their own, each would keep the longest it ever had.
type table struct {
	queries []step.Query
	spans   []step.Span
	pages   []step.PageID
	rows    int
	runner  *attend.Runner
}

// decode replaces the table. After an error, it must not be used.
func (t *table) decode(message *workerv1.Step, maxRows, groups, arenaPages int) (err error) {
	var spans, pages int
	for _, q := range message.Queries {
		for _, s := range q.GetSpans() {
			spans++
			pages += len(s.GetPages())
		}
	}
	switch queries := len(message.Queries); {
	case queries > maxRows:
		return fmt.Errorf("%d queries in a step of at most %d rows", queries, maxRows)
	case pages > wire.MaxTablePages:
		return fmt.Errorf("a page table of %d pages: it may have %d, so lower --max-num-seqs", pages, wire.MaxTablePages)
	}
	*t = table{queries: t.queries[:0], spans: slices.Grow(t.spans[:0], spans), pages: slices.Grow(t.pages[:0], pages), runner: t.runner}
	for i, q := range message.Queries {
		query := step.Query{Row: t.rows, Rows: int(q.GetRows()), Position: int(q.GetPosition()), Weighs: q.GetWeighs(), Decodes: q.GetDecodes()}
		t.rows += query.Rows
		switch {
		case query.Rows == 0:
			err = errors.New("no rows")
		case query.Decodes && query.Rows > step.MaxDecodeRows:
			err = fmt.Errorf("it decodes %d rows, and the limit is %d", query.Rows, step.MaxDecodeRows)
		case t.rows > maxRows:
			err = fmt.Errorf("it brings the step to %d rows, and the lease allows %d", t.rows, maxRows)
		case query.Position+query.Rows > wire.MaxPosition:
			err = fmt.Errorf("position %d is beyond the limit of %d", query.Position+query.Rows, wire.MaxPosition)
		default:
			query.Spans, err = t.decodeSpans(q.Spans, groups, arenaPages)
		}
		if err != nil {
			return fmt.Errorf("query %d: %w", i, err)
		}
		t.queries = append(t.queries, query)
	}
	return nil
}

func (t *table) decodeSpans(messages []*workerv1.Span, groups, arenaPages int) (_ []step.Span, err error) {
	first, last := len(t.spans), step.Span{}
	for i, s := range messages {
		from := len(t.pages)
		t.pages, err = decodePages(t.pages, s.GetPages(), arenaPages)
		if err != nil {
			return nil, err
		}
		span := step.Span{Group: int32(s.GetGroup()), First: int(s.GetFirst()), Pages: slices.Clip(t.pages[from:])}
		switch {
		case int(s.GetGroup()) >= groups:
			return nil, fmt.Errorf("span %d is in cache group %d, of a model with %d", i, s.GetGroup(), groups)
		case span.Group < last.Group:
			return nil, fmt.Errorf("span %d is in cache group %d, after one in group %d", i, span.Group, last.Group)
		case span.First%step.PageTokens != 0:
			return nil, fmt.Errorf("span %d starts at position %d, inside a page", i, span.First)
		case span.Group == last.Group && span.First < last.End():
			return nil, fmt.Errorf("span %d starts at position %d, before the previous one ends at %d", i, span.First, last.End())
		case span.End() > wire.MaxPosition:
			return nil, fmt.Errorf("span %d ends at position %d, and the limit is %d", i, span.End(), wire.MaxPosition)
		}
		t.spans = append(t.spans, span)
		last = span
	}
	return slices.Clip(t.spans[first:]), nil
}

// decodePages appends to ids.
func decodePages(ids []step.PageID, message []uint32, arenaPages int) ([]step.PageID, error) {
	for _, page := range message {
		if int(page) >= arenaPages {
			return nil, fmt.Errorf("page %d is beyond the worker's %d pages", page, arenaPages)
		}
		ids = append(ids, step.PageID(page))
	}
	return ids, nil
}
