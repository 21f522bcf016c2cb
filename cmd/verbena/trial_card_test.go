//go:build card && linux && (amd64 || arm64) && !noverbs

package main

import (
	"testing"

	"github.com/verbena-rdma/verbena/internal/simcard"
)

func TestCardDoctorShowsTheTrial(t *testing.T) {
	noReads := simcard.HFI1
	noReads.Opcodes &^= simcard.Read
	machine := simcard.Machine{Cards: []simcard.Card{{}, {BrokenWindowAtomics: true}, {Profile: simcard.QIB}, {Profile: noReads}}}
	simcard.Run(t, machine, func([]*simcard.Device) {
		t.Setenv("VERBENA_TRANSPORTS", "verbs")
		verbena(t, "doctor").Want(0,
			"ok +mlx5_0 port 1 trial: these work: .*inline writes; writes from several regions; reads into several regions; atomics; memory windows; atomics through memory windows\n",
			"ok +mlx5_1 port 1 trial: .*; memory windows\n",
			"warn +mlx5_1 port 1 trial: atomics through memory windows do not work .*, so leases with that right are registrations",
			"ok +qib0 port 1 trial: these work: writes, reads and empty messages; writes from several regions; reads into several regions; atomics\n",
			"works here over verbs mlx5_0:1, verbs mlx5_1:1, verbs qib0:1[.]")
		verbena(t, "doctor -d hfi1_0").Want(exitFailure, "FAIL +hfi1_0 port 1 trial: .*failed a trial .*update its driver")
	})
}
