package main

import (
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/progtest"
)

func TestMain(m *testing.M) { progtest.Main(m, main) }

func rping(t *testing.T, line string) *progtest.Program { return progtest.Call(t, run, line) }

func TestUsage(t *testing.T) {
	rping(t, "-h").Want(0, "Usage: rping", "-S bytes")
	for line, want := range map[string]string{
		"":            "either -s or -c",
		"-sc":         "either -s or -c",
		"-c":          "needs the server's address",
		"-s -S 5":     "-S is 5",
		"-s -p 70000": "-p is 70000",
		"-s -C -1":    "negative",
		"-s -x":       "not defined",
		"-s host":     "unexpected argument",
	} {
		rping(t, line).Want(2, want)
	}
}

func TestFlagsMayBeJoined(t *testing.T) {
	var got options
	want := options{client: true, verbose: true, validate: true, host: "server", port: 9, count: 3, size: 64}
	if err := got.parse(strings.Fields("-cvVC3 -a server -p9")); err != nil || got != want {
		t.Errorf("got %+v, %v", got, err)
	}
}
