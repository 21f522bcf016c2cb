//go:build card && linux && (amd64 || arm64) && !noverbs

package main

import (
	"net/netip"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardDoctorComparesTheClassWithTheDefault(t *testing.T) {
	addrs := []netip.Addr{netip.MustParseAddr("203.0.113.9")}
	machine := simcard.Machine{Cards: []simcard.Card{
		{Link: simcard.Ethernet, Addrs: addrs, DefaultTOS: 106}, {Link: simcard.Ethernet, Addrs: addrs, GlobalTrafficClass: 96},
	}}
	simcard.Run(t, machine, func([]*simcard.Device) {
		t.Setenv("VERBENA_TRANSPORTS", "verbs")
		verbena(t, "doctor").Want(0, `ok +mlx5_0 port 1 traffic class: 106 \(DSCP 26\), the port's default`, "warn +mlx5_0 port 1 GID: .*another network namespace")
		t.Setenv("VERBENA_TRAFFIC_CLASS", "dscp26")
		verbena(t, "doctor").Want(0, "ok +mlx5_0 port 1 traffic class: 104 .*agrees", "warn +mlx5_1 port 1 traffic class: .*forces 96")
		t.Setenv("VERBENA_TRAFFIC_CLASS", "26")
		verbena(t, "doctor -d mlx5_0").Want(0, `warn +mlx5_0 port 1 traffic class: 26 \(DSCP 6\) is set, but the port's default is 106.*\n +cure: unset`)
	})
}

func TestCardToolsExplainEachPort(t *testing.T) {
	machine := simcard.Machine{Cards: []simcard.Card{
		{PKeys: []uint16{0x7fff, 0, 0x8001}}, {PKeys: []uint16{0x7fff}}, {Forbidden: true}, {Profile: simcard.EFA},
	}}
	simcard.Run(t, machine, func(cards []*simcard.Device) {
		verbena(t, "devices -v").Want(0, "partitions: 0x7fff 0x8001\n", "cgroup forbids")
		verbena(t, "doctor").Want(0, `ok +mlx5_0 port 1 partition: 0x7fff \(limited\), 0x8001`, "warn +mlx5_1 port 1 partition: .*only full members",
			"warn +mlx5_2 permissions: .*cgroup.*\n +cure: have the job", "warn +efa_0 port 1: .*no reliable connections", "works here over verbs mlx5_0:1, shm")
		if opens := cards[2].Counts().Opens; opens != 2 {
			t.Errorf("two commands tried the forbidden node %d times", opens)
		}

		server := verbena(t, "doctor -d mlx5_0 -listen 127.0.0.1:0")
		client := verbena(t, "doctor -d mlx5_1 -dial 127.0.0.1:"+server.Port())
		server.Want(exitFailure, "cure: compare the partitions")
		if client.Want(exitFailure, "cure: compare the partitions"); strings.Contains(client.Output(), "firewall") {
			t.Errorf("it blames the routes:\n%s", client.Output())
		}

		t.Setenv("VERBENA_PARTITION", "8002")
		verbena(t, "doctor -d mlx5_0").Want(exitFailure, "FAIL +mlx5_0 port 1 partition: it is not in partition 0x8002")
	})
}
