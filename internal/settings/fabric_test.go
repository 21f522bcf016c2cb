package settings

import (
	"strings"
	"testing"
)

func TestFabricAsPeopleTypeIt(t *testing.T) {
	for entry, want := range map[string]Fabric{
		"TRAFFIC_CLASS=106": {TrafficClass: 106}, `TRAFFIC_CLASS= "0X6A"`: {TrafficClass: 106}, "TRAFFIC_CLASS=010": {TrafficClass: 10},
		"TRAFFIC_CLASS=DSCP 26": {TrafficClass: 104}, "TRAFFIC_CLASS=dscp=26": {TrafficClass: 104}, "TRAFFIC_CLASS=0": {TrafficClass: 2},
		"TRAFFIC_CLASS=dscp-26": {TrafficClass: 104}, "TRAFFIC_CLASS=DSCP_26": {TrafficClass: 104},
		"TRAFFIC_CLASS=Auto": {}, "SERVICE_LEVEL=15\r": {ServiceLevel: 15}, "SERVICE_LEVEL=": {},
		"PARTITION=0x8001": {Partition: 0x8001}, "PARTITION=8001": {Partition: 0x8001}, "PARTITION=0x1": {Partition: 1}, "PARTITION='FFFF'": {Partition: 0xffff},
	} {
		t.Run(entry, func(t *testing.T) {
			name, value, _ := strings.Cut(entry, "=")
			t.Setenv("VERBENA_"+name, value)
			if got, err := (Fabric{}).resolve(); err != nil || got != want {
				t.Errorf("got %+v, %v", got, err)
			}
			given := Fabric{1, 2, 3}
			if got, err := given.resolve(); err != nil || got != given {
				t.Errorf("the environment overrode the config: %+v, %v", got, err)
			}
		})
	}
}

func TestBadFabricNamesItsSource(t *testing.T) {
	for _, entry := range []string{
		"TRAFFIC_CLASS=256", "TRAFFIC_CLASS=-1", "TRAFFIC_CLASS=dscp64", "TRAFFIC_CLASS=dscp", "SERVICE_LEVEL=16", "SERVICE_LEVEL=high",
		"PARTITION=0", "PARTITION=0x8000", "PARTITION=32769", "PARTITION=0x",
	} {
		t.Run(entry, func(t *testing.T) {
			name, value, _ := strings.Cut(entry, "=")
			t.Setenv("VERBENA_"+name, value)
			if _, err := (Fabric{}).resolve(); err == nil || !strings.Contains(err.Error(), name+` is "`+value+`"; use `) {
				t.Errorf("got %v", err)
			}
		})
	}
	if _, err := (Fabric{Partition: 0x8000}).resolve(); err == nil || !strings.Contains(err.Error(), "Config.Partition") {
		t.Errorf("got %v", err)
	}
}
