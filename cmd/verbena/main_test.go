//go:build linux

package main

import (
	"encoding/json"
	"io"
	"net"
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/verbena-rdma/verbena/internal/progtest"
	"github.com/verbena-rdma/verbena/internal/testenv"
	"github.com/verbena-rdma/verbena/rdma"
)

func TestMain(m *testing.M) { progtest.Main(m, main) }

func verbena(t *testing.T, line string) *progtest.Program { return progtest.Call(t, run, line) }

func TestHelp(t *testing.T) {
	for _, c := range commands {
		verbena(t, "-h").Want(0, c.name+" +"+c.summary[:10])
		verbena(t, c.name+" -h").Want(0, "Usage: verbena "+c.name)
		verbena(t, "help "+c.name).Want(0, "Usage: verbena "+c.name)
	}
}

func TestVersion(t *testing.T) {
	for _, line := range []string{"version", "--version"} {
		verbena(t, line).Want(0, `verbena \S+ go1\.\S+ linux/`)
	}
}

func TestUsageErrors(t *testing.T) {
	for line, want := range map[string]string{
		"":                            "Usage",
		"frobnicate":                  `unknown command "frobnicate"`,
		"devices -x":                  "not defined: -x",
		"devices soft0":               "unexpected argument",
		"doctor -listen :1 -dial a:1": "not both",
		"doctor -dial nowhere":        "missing port",
		"doctor -d soft0:x":           "a name and a port",
		"doctor -debug":               "not defined: -debug",
		"pingpong":                    "rc, uc, ud or dc",
		"pingpong xrc":                "rc, uc, ud or dc",
		"pingpong rc a b":             `unexpected argument "b"`,
		"pingpong rc -s -1":           "-s .* is -1",
		"pingpong rc -n many":         "invalid value",
		"pingpong rc -m 1000":         "not 256, 512",
		"pingpong rc -p 70000":        "outside 0 to 65535",
		"pingpong rc -r 0":            "outside 1 to",
	} {
		verbena(t, line).Want(exitUsage, want)
	}
}

func TestPingpongFlagsAsPeopleTypeThem(t *testing.T) {
	want := pingpongOptions{
		service: rdma.UC, host: "::1", device: "mlx5_0", tcpPort: 99, port: 2, size: 16, mtu: 512, depth: 7, iters: 8, level: 3,
		gidIndex: new(0), events: true, check: true, timeout: 5 * time.Second,
	}
	for _, line := range []string{
		"uc -p 99 -d mlx5_0 -i 2 -s 16 -m 512 -r 7 -n 8 -l 3 -e -g 0 -c ::1",
		"-p99 UC -dmlx5_0 [::1] -i2 -s0x10 -m512 -r7 -l3 -g0 -ecn8",
		"uc ::1 --port=99 --ib-dev mlx5_0 --ib-port=2 --size=16 --mtu=512 --rx-depth=7 --iters=8 --sl=3 --events --gid-idx=0 --chk",
	} {
		if got, err := parsePingpong(strings.Fields(line), io.Discard); err != nil || !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v, %v", line, got, err)
		}
	}
}

func TestDevices(t *testing.T) {
	verbena(t, "devices").Want(0, `(?m)^soft0 +[0-9a-f]{16}\n\z`)
	verbena(t, "devices -v").Want(0, "NUMA node", "port 1: active", "GID 0: .*recommended")
	p := verbena(t, "devices -json -v")
	p.Want(0)
	var list []deviceReport
	testenv.Check(t, json.Unmarshal([]byte(p.Output()), &list))
	if last := list[len(list)-1]; last.Name != "soft0" || !last.Software || len(last.Ports[0].GIDs) == 0 {
		t.Errorf("the last device is %+v", last)
	}
}

func TestDoctorWithoutRDMA(t *testing.T) {
	progtest.Start(t, "env VERBENA_LIBIBVERBS=/nonexistent "+progtest.Self(t)+"doctor").Await(
		`(?s)library: .*cure: install.*ok +transfer over shm.*ok +transfer over tcp.*works here over shm, tcp`)
	verbena(t, "doctor -d nosuch0").Want(exitFailure, "FAIL +settings: .*-d: .*nosuch0.*the known devices are .*soft0", "cure: name a device")
	verbena(t, "doctor -d soft0:9").Want(exitFailure, "FAIL +settings: .*ports of soft0 are numbered from 1 to 1", "cure: name a port")
	verbena(t, "doctor -d soft0:1").Want(0)

	server := progtest.Start(t, progtest.Self(t)+"doctor -d soft0 -listen 127.0.0.1:0")
	verbena(t, "doctor -d soft0 -dial 127.0.0.1:"+server.Port()).Want(0, "ok +transfer over shm")
	server.Want(0, "ok +transfer over shm")
}

func TestDoctorWithAWrongPeer(t *testing.T) {
	server := verbena(t, "pingpong rc -d soft0 -p 0")
	addr := "127.0.0.1:" + server.Port()
	verbena(t, "doctor -d soft0 -listen "+addr).Want(exitFailure, "FAIL +listen", "cure: choose a free port")
	verbena(t, "doctor -d soft0 -timeout 1s -dial "+addr).Want(exitFailure, "FAIL +dial", "cure: run 'verbena doctor -listen'")
}

func TestPingpongBetweenProcesses(t *testing.T) {
	for _, flags := range []string{"rc -s 100000", "rc -s 0 -r 1 -e", "uc", "ud", "dc -e"} {
		line := "pingpong -d soft0 -n 40 -r 16 -c --timeout 1m " + flags
		server := progtest.Start(t, progtest.Self(t)+line+" -p 0")
		verbena(t, line+" 127.0.0.1 -p "+server.Port()).Want(0, "Mbit/sec", "40 iters .* usec/iter")
		server.Want(0, "40 iters")
	}
}

func TestPingpongNamesTheCause(t *testing.T) {
	for flags, want := range map[string]string{
		"ud -s 5000":       "UD message of 5000 bytes is over the MTU of 4096",
		"rc -g 77":         "GID index 77",
		"rc -i 9":          "no port 9",
		"rc -d nosuch0":    "known devices are .*soft0",
		"rc -r 2000000000": "holds at most",
	} {
		verbena(t, "pingpong -d soft0 -p 0 "+flags).Want(exitFailure, want)
	}

	server := verbena(t, "pingpong rc -d soft0 -p 0 -s 20")
	verbena(t, "pingpong rc -d soft0 -s 10 127.0.0.1 -p "+server.Port())
	server.Want(exitFailure, "the same -s")

	server = verbena(t, "pingpong rc -d soft0 -p 0")
	stranger, err := net.Dial("tcp", "127.0.0.1:"+server.Port())
	testenv.Check(t, err)
	defer stranger.Close()
	_, err = io.WriteString(stranger, strings.Repeat("GET / HTTP/1.1\r\n", 4))
	testenv.Check(t, err)
	server.Want(exitFailure, "not a pingpong program")
}

func TestPingpongOutlivesItsPeer(t *testing.T) {
	for _, service := range []string{"rc", "ud"} {
		line := "pingpong -d soft0 -e -n 2000000000 " + service
		server := progtest.Start(t, progtest.Self(t)+line+" -p 0")
		client := verbena(t, line+" 127.0.0.1 --timeout 300ms -p "+server.Port())
		client.Await("remote address")
		server.Kill()
		client.Want(exitFailure, "peer was silent|peer is gone")
	}
}

func FuzzReadAddress(f *testing.F) {
	f.Add("0001:000011:abcdef:00000000000000000000ffffc0000201\x00")
	f.Add("0001:000011:abcdef:00000000000000000000ffffc00002\x00\x00\x00")
	f.Fuzz(func(t *testing.T, text string) {
		a, err := readAddress(strings.NewReader(text))
		if err != nil {
			return
		}
		if again, err := readAddress(strings.NewReader(a.encode())); err != nil || again != a {
			t.Errorf("%q is %v, which comes back as %v, %v", text, a, again, err)
		}
	})
}
