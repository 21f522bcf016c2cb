//go:build linux

package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdmatest"
	"github.com/verbena-rdma/verbena/rpc"
	"github.com/verbena-rdma/verbena/runtime"
)

const roleVariable = "KV_TEST_ROLE"

var check = testenv.Check

func TestMain(m *testing.M) {
	switch os.Getenv(roleVariable) {
	case "main":
		main()
	case "puppet":
		puppet(os.Args[1])
	default:
		testenv.Main(m)
	}
}

// command returns this binary as another process, in the given role.
func command(t *testing.T, cfg runtime.Config, role string, args ...string) *exec.Cmd {
	self, err := os.Executable()
	check(t, err)
	cmd := exec.CommandContext(testenv.Context(t), self, args...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role, "GORACE=atexit_sleep_ms=0",
		"VERBENA_TRANSPORTS="+string(cfg.Transports[0]), "VERBENA_DEVICE="+cfg.Device)
	return cmd
}

type cache struct {
	*Server
	addr     string
	clientRT *runtime.Runtime
}

func startCache(t *testing.T, cfg runtime.Config, memory int) *cache {
	a, b := rdmatest.Pair(t, cfg)
	s, err := NewServer(b.Runtime, memory)
	check(t, err)
	l, err := b.Runtime.Listen("127.0.0.1:0")
	check(t, err)
	go func() { _ = s.Serve(l) }()
	t.Cleanup(func() { check(t, s.Close()) })
	return &cache{s, l.Addr().String(), a.Runtime}
}

func dial(t *testing.T, rt *runtime.Runtime, addr string) *Client {
	c, err := Dial(testenv.Context(t), rt, addr)
	check(t, err)
	t.Cleanup(func() { c.Close() })
	return c
}

// wantValue gets key often enough to make it hot.
func wantValue(t *testing.T, c *Client, key string, want []byte) {
	t.Helper()
	for range hotGets + 1 {
		if got, err := c.Get(testenv.Context(t), key); err != nil || !bytes.Equal(got, want) {
			t.Fatalf("got %d bytes and error %v, not the %d bytes that were put", len(got), err, len(want))
		}
	}
}

func TestHotValuesNeedNoHandlerAndAreNeverStale(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		s, ctx := startCache(t, cfg, 1<<20), testenv.Context(t)
		reader, writer := dial(t, s.clientRT, s.addr), dial(t, s.clientRT, s.addr)
		wantMissing := func() {
			t.Helper()
			_, err := reader.Get(ctx, "k")
			testenv.WantError(t, err, ErrNotFound)
		}
		var value []byte
		for _, size := range []int{0, maxInline, maxInline + 1, 100_000, 5000, 10} {
			value = testenv.Pattern(uint64(size), size)
			check(t, writer.Put(ctx, "k", value))
			wantValue(t, reader, "k", value)
			hits := s.Stats().Hits
			if wantValue(t, reader, "k", value); s.Stats().Hits != hits {
				t.Errorf("a hot value of %d bytes was served by a handler", size)
			}
		}
		check(t, writer.Delete(ctx, "k"))
		wantMissing()

		check(t, writer.Put(ctx, "k", value))
		wantValue(t, reader, "k", value)
		for i := range 12 {
			check(t, writer.Put(ctx, fmt.Sprint(i), make([]byte, 120_000)))
		}
		wantMissing()
		if got := s.Stats(); got.Bytes != got.Keys*120_000 || got.Bytes > 1<<20 || got.Evictions == 0 || got.Pinned != 0 {
			t.Errorf("after filling the cache: %+v", got)
		}
	})
}

func TestTornRecordIsRefused(t *testing.T) {
	s, ctx := startCache(t, testenv.Configs()[0], minMemory), testenv.Context(t)
	c, value := dial(t, s.clientRT, s.addr), testenv.Pattern(1, 4000)
	check(t, c.Put(ctx, "k", value))
	wantValue(t, c, "k", value)
	at, _ := c.hint("k")
	s.store.arena.Bytes()[at.Offset+3000]++ // as a read sees it that passed the stamp before an eviction
	_, err := c.readDirectly(ctx, at)
	testenv.WantError(t, err, errStale)
}

func TestPinnedRecordsAreSteppedOver(t *testing.T) {
	s, ctx := startCache(t, testenv.Configs()[0], minMemory), testenv.Context(t)
	c, value := dial(t, s.clientRT, s.addr), make([]byte, minMemory/largestShare-stampSize)
	var pinned []*record
	for range largestShare {
		pinned = append(pinned, s.store.reserve(len(value)))
	}
	wantCode := func(err error, code uint32) {
		t.Helper()
		if remote, ok := errors.AsType[*rpc.RemoteError](err); !ok || remote.Code != code {
			t.Errorf("got %v, want code %d", err, code)
		}
	}
	wantCode(c.Put(ctx, "k", value), codeBusy)
	wantCode(c.Put(ctx, "k", make([]byte, minMemory)), codeInvalid)
	wantCode(c.Put(ctx, strings.Repeat("k", maxKey+1), nil), codeInvalid)
	s.store.unpin(pinned[3])
	for _, key := range []string{"a", "b"} {
		check(t, c.Put(ctx, key, value))
		if wantValue(t, c, key, value); c.hints[key].Offset != pinned[3].Offset {
			t.Errorf("%s is at %d, which is pinned", key, c.hints[key].Offset)
		}
	}
}

func lastWord(t *testing.T, lines *bufio.Reader) string {
	line, err := lines.ReadString('\n')
	check(t, err)
	return strings.TrimSpace(line[strings.LastIndex(line, " ")+1:])
}

func startProgram(t *testing.T, cfg runtime.Config) (server *exec.Cmd, output *bufio.Reader, vars, addr string) {
	server = command(t, cfg, "main", "serve", "-addr=127.0.0.1:0", "-debug=127.0.0.1:0", "-memory=1048576")
	server.Stderr = os.Stderr
	stdout, err := server.StdoutPipe()
	check(t, errors.Join(err, server.Start()))
	t.Cleanup(func() { _, _ = server.Process.Kill(), server.Wait() })
	output = bufio.NewReader(stdout)
	return server, output, lastWord(t, output), lastWord(t, output)
}

func readVars(t *testing.T, url string) (vars struct {
	Verbena runtime.Stats
	KV      Stats
}) {
	resp, err := (&http.Client{Transport: &http.Transport{DisableKeepAlives: true}}).Get(url)
	check(t, err)
	defer resp.Body.Close()
	check(t, json.NewDecoder(resp.Body).Decode(&vars))
	return vars
}

func TestCommandsAndStatistics(t *testing.T) {
	cfg := testenv.Configs()[0]
	_, _, url, addr := startProgram(t, cfg)
	value := testenv.Pattern(1, 50_000)
	run := func(verb string) ([]byte, error) {
		cmd := command(t, cfg, "main", verb, "-addr", addr, "k")
		cmd.Stdin = bytes.NewReader(value)
		return cmd.CombinedOutput()
	}
	for _, step := range []struct {
		verb string
		want []byte
	}{{"put", nil}, {"get", value}, {"delete", nil}} {
		if got, err := run(step.verb); err != nil || !bytes.Equal(got, step.want) {
			t.Fatalf("%s printed %.100q, and ended with %v", step.verb, got, err)
		}
	}
	if got, err := run("get"); err == nil || string(got) != "kv: no such key\n" {
		t.Errorf("a get of a deleted key printed %.100q, and ended with %v", got, err)
	}
	if vars := readVars(t, url); vars.KV.Puts != 1 || vars.KV.Misses != 1 || vars.Verbena.BytesRead != 50_000 || vars.Verbena.BytesWritten != 50_000 {
		t.Errorf("the statistics are %+v", vars)
	}
}

func TestSIGTERMDrains(t *testing.T) {
	testenv.Each(t, func(t *testing.T, cfg runtime.Config) {
		server, output, url, addr := startProgram(t, cfg)
		a, _ := rdmatest.Pair(t, cfg)
		c, ctx := dial(t, a.Runtime, addr), testenv.Context(t)
		const writers = 8
		ended := make(chan error, writers)
		for i := range writers {
			go func() {
				var err error
				for value := make([]byte, 30_000); err == nil; {
					err = c.Put(ctx, fmt.Sprint(i), value)
				}
				ended <- err
			}()
		}
		testenv.Eventually(t, "puts are flowing", func() bool { return readVars(t, url).KV.Puts > writers })
		check(t, server.Process.Signal(syscall.SIGTERM))
		for range writers {
			if err := <-ended; !errors.Is(err, rpc.ErrServerClosed) || errors.Is(err, runtime.ErrInFlight) {
				t.Errorf("a put was cut off, not refused: %v", err)
			}
		}
		if rest, err := io.ReadAll(output); string(rest) != "drained\n" || errors.Join(err, server.Wait()) != nil {
			t.Errorf("the server printed %q, and ended with %v", rest, server.ProcessState)
		}
	})
}
