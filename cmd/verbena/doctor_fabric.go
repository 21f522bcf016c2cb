package main

import (
	"fmt"
	"slices"

	"github.com/verbena-rdma/verbena/internal/pkey"
	"github.com/verbena-rdma/verbena/internal/settings"
	"github.com/verbena-rdma/verbena/rdma"
)

// checkFabric compares the settings with what the administrator gave an active port.
// It also reports whether the port can reach itself.
func (d *doctor) checkFabric(subject string, dev *rdma.Device, port int, attr rdma.PortAttr) (findings []finding, loops bool) {
	switch {
	case attr.LinkLayer == rdma.LinkInfiniBand:
		findings, loops = checkPartition(subject+" partition", dev, port, d.chosen.Partition)
		if d.chosen.TrafficClass != 0 {
			findings = append(findings, finding{
				warned, subject + " traffic class", settings.TrafficClassVariable + " has no effect within an InfiniBand subnet",
				"set " + settings.ServiceLevelVariable + " instead, unless the traffic crosses an InfiniBand router",
			})
		}
		return findings, loops
	case !dev.Info().IWARP:
		findings = append(findings, checkClass(subject+" traffic class", dev, port, d.chosen.TrafficClass))
	}
	if d.chosen.Partition != 0 {
		findings = append(findings, finding{
			warned, subject + " partition", "only InfiniBand has partitions, so " + settings.PartitionVariable + " has no effect here",
			"unset it, or name an InfiniBand card in " + settings.DeviceVariable,
		})
	}
	return findings, true
}

func checkPartition(subject string, dev *rdma.Device, port int, want uint16) (_ []finding, loops bool) {
	table, err := dev.PKeys(port)
	if err == nil && table == nil {
		return []finding{{warned, subject, "its table cannot be read, so the first entry is used", "mount /sys in the container"}}, true
	}
	var keys []uint16
	if err == nil {
		keys, err = pkey.Require(table, want)
	}
	switch {
	case err != nil:
		return []finding{{failed, subject, err.Error(), ""}}, false
	case !slices.ContainsFunc(keys, pkey.Full):
		return []finding{{
			warned, subject, pkey.Format(keys) + ", so it reaches only full members, and not itself",
			"have the subnet manager make it a full member, or check the path to one with -dial",
		}}, false
	}
	return []finding{{passed, subject, pkey.Format(keys), ""}}, true
}

func checkClass(subject string, dev *rdma.Device, port int, set uint8) finding {
	describe := func(class uint8) string { return fmt.Sprintf("%d (DSCP %d)", class, class>>2) }
	const unset = "unset " + settings.TrafficClassVariable
	byDefault, forced, err := dev.DefaultTrafficClass(port)
	switch differs := set>>2 != byDefault>>2; {
	case err != nil:
		return finding{failed, subject, err.Error(), ""}
	case byDefault == 0 && !forced && set == 0:
		return finding{passed, subject, "0, and the port shows no default; if the network has a lossless class, set " + settings.TrafficClassVariable, ""}
	case byDefault == 0 && !forced:
		return finding{passed, subject, describe(set) + "; the port shows no default", ""}
	case set == 0:
		return finding{passed, subject, describe(byDefault) + ", the port's default", ""}
	case differs && forced:
		return finding{
			warned, subject, fmt.Sprintf("%s is set, but the driver forces %s", describe(set), describe(byDefault)),
			fmt.Sprintf("%s, or have the administrator change %s/%s/tc/%d/traffic_class", unset, sysfsDevices, dev.Info().Name, port),
		}
	case differs:
		return finding{
			warned, subject, fmt.Sprintf("%s is set, but the port's default is %s, so traffic may miss the lossless class", describe(set), describe(byDefault)),
			unset + ", unless the network is set up for that class too",
		}
	}
	return finding{passed, subject, describe(set) + ", which agrees with the port's default", ""}
}
