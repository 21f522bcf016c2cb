//go:build linux

package main

import (
	"cmp"
	"net"
	"testing"

	"github.com/verbena-rdma/verbena/internal/progtest"
	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestMain(m *testing.M) { progtest.Main(m, main) }

func verbs(t *testing.T, flags string) *progtest.Program {
	return progtest.Start(t, progtest.Self(t)+"-d "+cmp.Or(testenv.Device(), "soft0")+" "+flags)
}

const fromClient, fromServer = `server: received "hello from the client"`, `client: received "hello from the server"`

func TestTwoGoroutines(t *testing.T) { verbs(t, "").Want(0, fromClient, fromServer) }

func TestTwoProcesses(t *testing.T) {
	server := verbs(t, "-listen 127.0.0.1:0")
	verbs(t, "-dial 127.0.0.1:"+server.Port()).Want(0, fromServer)
	server.Want(0, fromClient)
}

func TestAPeerThatLeaves(t *testing.T) {
	server := verbs(t, "-listen 127.0.0.1:0")
	peer, err := net.Dial("tcp", "127.0.0.1:"+server.Port())
	testenv.Check(t, err)
	peer.Close()
	server.Want(1, "the peer has gone")
}
