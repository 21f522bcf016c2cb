//go:build lab && linux && (amd64 || arm64) && !noverbs

package ibv_test

import (
	"slices"
	"testing"

	"github.com/verbena-rdma/verbena/internal/ibv"
	"github.com/verbena-rdma/verbena/rdma"
)

// Package driver names only some of these values, and rdma's tests compare those with its own.
func TestHeadersHaveThePublicValues(t *testing.T) {
	claims := slices.Concat(
		ibv.Values("IBV_PORT_", "DOWN INIT ARMED ACTIVE ACTIVE_DEFER",
			rdma.PortDown, rdma.PortInit, rdma.PortArmed, rdma.PortActive, rdma.PortActiveDefer),
		ibv.Values("IBV_GID_TYPE_", "IB ROCE_V1 ROCE_V2", rdma.GIDInfiniBand, rdma.GIDRoCEv1, rdma.GIDRoCEv2),
		ibv.Values("IBV_EVENT_", "CQ_ERR QP_FATAL QP_REQ_ERR QP_ACCESS_ERR COMM_EST SQ_DRAINED PATH_MIG PATH_MIG_ERR DEVICE_FATAL "+
			"PORT_ACTIVE PORT_ERR LID_CHANGE PKEY_CHANGE SM_CHANGE SRQ_ERR SRQ_LIMIT_REACHED QP_LAST_WQE_REACHED CLIENT_REREGISTER GID_CHANGE",
			rdma.EventCQError, rdma.EventQPFatal, rdma.EventQPRequestError, rdma.EventQPAccessError, rdma.EventEstablished,
			rdma.EventSQDrained, rdma.EventPathMigrated, rdma.EventPathMigrationError, rdma.EventDeviceFatal,
			rdma.EventPortActive, rdma.EventPortError, rdma.EventLIDChange, rdma.EventPKeyChange, rdma.EventSMChange,
			rdma.EventSRQError, rdma.EventSRQLimit, rdma.EventLastRequestReached, rdma.EventClientReregister, rdma.EventGIDChange),
		ibv.Values("IBV_WC_", "SUCCESS LOC_LEN_ERR LOC_QP_OP_ERR LOC_EEC_OP_ERR LOC_PROT_ERR WR_FLUSH_ERR MW_BIND_ERR BAD_RESP_ERR "+
			"LOC_ACCESS_ERR REM_INV_REQ_ERR REM_ACCESS_ERR REM_OP_ERR RETRY_EXC_ERR RNR_RETRY_EXC_ERR LOC_RDD_VIOL_ERR "+
			"REM_INV_RD_REQ_ERR REM_ABORT_ERR INV_EECN_ERR INV_EEC_STATE_ERR FATAL_ERR RESP_TIMEOUT_ERR GENERAL_ERR",
			rdma.Success, rdma.LocalLengthError, rdma.LocalQPError, 3, rdma.LocalProtectionError,
			rdma.Flushed, rdma.BindError, rdma.BadResponse, rdma.LocalAccessError, rdma.RemoteInvalidRequest,
			rdma.RemoteAccessError, rdma.RemoteOperationError, rdma.RetriesExceeded, rdma.RNRRetriesExceeded,
			14, 15, rdma.RemoteAborted, 17,
			18, rdma.FatalError, rdma.ResponseTimeout, rdma.GeneralError),
	)
	if out, err := ibv.Compile(t, claims); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
}
