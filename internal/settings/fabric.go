package settings

import (
	"math"
	"strconv"
	"strings"

	"github.com/verbena-rdma/verbena/internal/pkey"
)

// The variables that stand in for the zero fields of Fabric.
const (
	TrafficClassVariable = "VERBENA_TRAFFIC_CLASS"
	ServiceLevelVariable = "VERBENA_SERVICE_LEVEL"
	PartitionVariable    = "VERBENA_PARTITION"
)

const (
	maxServiceLevel = 15
	maxDSCP         = 63
	// A class of 0 would get the port's default. This has the same DSCP, and only says that ECN works.
	bestEffortClass = 2
)

// Fabric says how the network is to treat a connection's packets.
type Fabric struct {
	TrafficClass, ServiceLevel uint8
	Partition                  uint16
}

// resolve checks the fields that are set, and reads the others from the environment.
func (f Fabric) resolve() (_ Fabric, err error) {
	switch {
	case f.ServiceLevel > maxServiceLevel:
		return f, refuse("use 0 to 15", "Config.ServiceLevel is %d", f.ServiceLevel)
	case f.Partition != 0 && pkey.Partition(f.Partition) == 0:
		return f, refuse(partitionCure, "Config.Partition is %#x, which names no partition", f.Partition)
	}
	if err := fill(&f.TrafficClass, TrafficClassVariable, parseClass,
		"use the whole byte, from 0 to 255, as in 106 or 0x6a, or a DSCP, as in dscp26"); err != nil {
		return f, err
	}
	if err := fill(&f.ServiceLevel, ServiceLevelVariable, parseLevel, "use 0 to 15"); err != nil {
		return f, err
	}
	err = fill(&f.Partition, PartitionVariable, parsePartition, partitionCure)
	return f, err
}

const partitionCure = "use a key that 'verbena devices -v' lists, in hexadecimal as in 0x8001, and not its index"

func fill[T uint8 | uint16](field *T, variable string, parse func(string) (T, bool), cure string) error {
	text := Getenv(variable)
	if *field != 0 || text == "" || strings.EqualFold(text, "auto") {
		return nil
	}
	value, ok := parse(strings.ToLower(text))
	if !ok {
		return refuse(cure, "%s is %q", variable, text)
	}
	*field = value
	return nil
}

// parseByte reads decimal, or hexadecimal after 0x. A leading zero does not mean octal.
func parseByte(text string, limit uint8) (uint8, bool) {
	base := 10
	text, hex := strings.CutPrefix(text, "0x")
	if hex {
		base = 16
	}
	n, err := strconv.ParseUint(text, base, 8)
	return uint8(n), err == nil && uint8(n) <= limit
}

func parseLevel(text string) (uint8, bool) { return parseByte(text, maxServiceLevel) }

func parseClass(text string) (class uint8, ok bool) {
	if dscp, found := strings.CutPrefix(text, "dscp"); found {
		class, ok = parseByte(strings.TrimLeft(dscp, " =:-_"), maxDSCP)
		class <<= 2
	} else {
		class, ok = parseByte(text, math.MaxUint8)
	}
	if class == 0 {
		class = bestEffortClass
	}
	return class, ok
}

// parsePartition reads hexadecimal even without 0x, since that is how keys are
// printed, as in the interface name ib0.8001.
func parsePartition(text string) (uint16, bool) {
	n, err := strconv.ParseUint(strings.TrimPrefix(text, "0x"), 16, 16)
	return uint16(n), err == nil && pkey.Partition(uint16(n)) != 0
}
