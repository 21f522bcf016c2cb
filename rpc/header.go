package rpc

import (
	"context"
	"errors"
	"fmt"

	"github.com/verbena-rdma/verbena/internal/rpcwire"
	"github.com/verbena-rdma/verbena/runtime"
)

// WithHeader returns a context whose calls carry a header, which the handler reads with
// [Header]. It replaces an earlier value of key, and an empty value removes that.
//
// A key is 1 to 255 characters of ASCII with no space or control character, and its letter
// case does not matter. A value is UTF-8 with no control character. Keys and values may have
// 8 KiB in all, counting 3 bytes more for each header. After a header that breaks these rules
// calls fail, unsent; if it is for the size, with [runtime.ErrMessageTooLarge].
func WithHeader(ctx context.Context, key, value string) context.Context {
	c := &headersContext{Context: ctx}
	if earlier, ok := ctx.Value(headersKey{}).(*headersContext); ok {
		if c.headers = earlier.headers; earlier.err != nil {
			return ctx
		}
	}
	var err error
	switch c.headers, err = c.headers.With(key, value); {
	case errors.Is(err, rpcwire.ErrHeadersTooLarge):
		c.err = fmt.Errorf("rpc: %w: the header %.64q: %w; put large values in the request", runtime.ErrMessageTooLarge, key, err)
	case err != nil:
		c.err = fmt.Errorf("rpc: the header %.64q: %w", key, err)
	}
	return c
}

// Header returns a header of the call that a handler is serving, or "" if it has none by that
// key, in any letter case. The value is UTF-8 with no control character, and may be kept.
// The handler's own calls carry only the headers that it gives to [WithHeader].
func Header(ctx context.Context, key string) string {
	if c, ok := ctx.Value(contextKey{}).(*callContext); ok {
		return c.headers.Get(key)
	}
	return ""
}

type headersKey struct{}

// headersContext holds the headers for calls, ready to send.
type headersContext struct {
	context.Context
	headers rpcwire.Headers
	err     error
}

func (c *headersContext) Value(key any) any {
	if key == (headersKey{}) {
		return c
	}
	return c.Context.Value(key)
}

// String keeps the values out of a log that prints the context.
func (c *headersContext) String() string { return "rpc.WithHeader" }

// takeHeaders copies the headers from the start of j's request, and returns the rest.
func (j *job) takeHeaders() ([]byte, error) {
	headers := rpcwire.Headers(j.request.bytes[:j.headersSize])
	if err := headers.Check(); err != nil {
		return nil, fmt.Errorf("the call's headers are malformed: %w", err)
	}
	j.ctx.headers = headers
	return j.request.bytes[j.headersSize:], nil
}
