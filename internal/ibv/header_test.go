//go:build lab && linux && (amd64 || arm64) && !noverbs

package ibv

import (
	"fmt"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// mirror pairs a Go struct with the C type that it stands for.
type mirror struct {
	goType reflect.Type
	cType  string
	prefix bool // only C allocates it, so the Go struct may end early
}

func whole[T any](cType string) mirror  { return mirror{reflect.TypeFor[T](), cType, false} }
func prefix[T any](cType string) mirror { return mirror{reflect.TypeFor[T](), cType, true} }

var mirrors = []mirror{
	whole[cDevice]("struct ibv_device"),
	prefix[cContext]("struct ibv_context"),
	whole[cContextOps]("struct ibv_context_ops"),
	whole[cDeviceAttr]("struct ibv_device_attr"),
	whole[cPortAttr]("struct ibv_port_attr"),
	whole[cGIDEntry]("struct ibv_gid_entry"),
	whole[cAsyncEvent]("struct ibv_async_event"),
	prefix[cChannel]("struct ibv_comp_channel"),
	prefix[cCQ]("struct ibv_cq"),
	whole[cWC]("struct ibv_wc"),
	prefix[cMR]("struct ibv_mr"),
	prefix[cMW]("struct ibv_mw"),
	whole[cAHAttr]("struct ibv_ah_attr"),
	whole[cSRQAttr]("struct ibv_srq_attr"),
	whole[cSRQInitAttr]("struct ibv_srq_init_attr"),
	whole[cQPCap]("struct ibv_qp_cap"),
	whole[cQPInitAttr]("struct ibv_qp_init_attr_ex"),
	whole[cQP]("struct ibv_qp"),
	whole[cQPAttr]("struct ibv_qp_attr"),
	whole[cSendWR]("struct ibv_send_wr"),
	whole[cAtomicWR]("MEMBER(struct ibv_send_wr, wr.atomic)"),
	whole[cRDMAWR]("MEMBER(struct ibv_send_wr, wr.rdma)"),
	whole[cUDWR]("MEMBER(struct ibv_send_wr, wr.ud)"),
	whole[cBindWR]("MEMBER(struct ibv_send_wr, bind_mw)"),
	whole[cRecvWR]("struct ibv_recv_wr"),
	whole[driver.SGE]("struct ibv_sge"),
	whole[cDVInitAttr]("struct mlx5dv_qp_init_attr"),
	prefix[cQPEx]("struct ibv_qp_ex"),
	prefix[cDVQPEx]("struct mlx5dv_qp_ex"),
	whole[cDataBuf]("struct ibv_data_buf"),
	whole[cEventChannel]("struct rdma_event_channel"),
	prefix[cCMID]("struct rdma_cm_id"),
	whole[cConnParam]("struct rdma_conn_param"),
	prefix[cCMEvent]("struct rdma_cm_event"),
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func cName(f reflect.StructField) string {
	if name, ok := f.Tag.Lookup("c"); ok {
		return name
	}
	if name, ok := map[string]string{"Len": "length", "Key": "lkey"}[f.Name]; ok { // of driver.SGE
		return name
	}
	return strings.ToLower(wordStart.ReplaceAllString(f.Name, "${1}_$2"))
}

func (m mirror) claims() []string {
	relation := "=="
	if m.prefix {
		relation = ">="
	}
	claims := []string{fmt.Sprintf("sizeof(%s) %s %d", m.cType, relation, m.goType.Size())}
	if !m.prefix {
		claims = append(claims, fmt.Sprintf("_Alignof(%s) == %d", m.cType, m.goType.Align()))
	}
	for f := range m.goType.Fields() {
		if f.Name != "_" {
			claims = append(claims,
				fmt.Sprintf("offsetof(%s, %s) == %d", m.cType, cName(f), f.Offset),
				fmt.Sprintf("sizeof(MEMBER(%s, %s)) == %d", m.cType, cName(f), f.Type.Size()))
		}
	}
	return claims
}

// Values claims that each of the space-separated C names, after its prefix, has the next Go value.
func Values[T ~uint8 | ~uint32 | ~int32 | ~int](prefix, names string, want ...T) []string {
	fields := strings.Fields(names)
	claims := []string{fmt.Sprintf("%d == %d /* names after %s */", len(fields), len(want), prefix)}
	for i, name := range fields[:min(len(fields), len(want))] {
		claims = append(claims, fmt.Sprintf("(%s%s) == %d", prefix, name, want[i]))
	}
	return claims
}

var constants = [][]string{
	Values("IBV_", "TRANSPORT_IB QPF_GRH_REQUIRED", transportIB, portNeedsGRH),
	Values("IBV_", "TRANSPORT_IWARP FORK_UNNEEDED ATOMIC_NONE MW_TYPE_2 DEVICE_MEM_WINDOW_TYPE_2A DEVICE_MEM_WINDOW_TYPE_2B SRQ_LIMIT",
		transportIWARP, forkUnneeded, atomicNone, windowType2, capWindow2A, capWindow2B, srqAttrLimit),
	Values("IBV_MTU_", "256 256 512 1024 2048 4096", mtu256, mtuCode(256), mtuCode(512), mtuCode(1024), mtuCode(2048), mtuCode(4096)),
	Values("IBV_QPT_", "RC UC UD DRIVER", qpTypeRC, qpTypeUC, qpTypeUD, qpTypeDriver),
	Values("IBV_QP_INIT_ATTR_", "PD SEND_OPS_FLAGS", initAttrPD, initAttrSendOps),
	Values("MLX5DV_", "QP_INIT_ATTR_MASK_QP_CREATE_FLAGS QP_CREATE_DISABLE_SCATTER_TO_CQE QP_INIT_ATTR_MASK_DC DCTYPE_DCT DCTYPE_DCI",
		dvAttrFlags, dvNoScatter, dvAttrDC, dcTypeTarget, dcTypeInitiator),
	Values("IBV_QP_EX_WITH_", "RDMA_WRITE|IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM|IBV_QP_EX_WITH_SEND|"+
		"IBV_QP_EX_WITH_SEND_WITH_IMM|IBV_QP_EX_WITH_RDMA_READ ATOMIC_CMP_AND_SWP|IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD",
		sendOpsPlain, sendOpsAtomic),
	Values("RDMA_", "PS_TCP OPTION_ID OPTION_ID_TOS OPTION_ID_REUSEADDR", portSpaceTCP, optionID, optionTOS, optionReuseAddr),
	Values("RDMA_CM_EVENT_", "ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST CONNECT_RESPONSE "+
		"CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL",
		CMAddrResolved, CMAddrError, CMRouteResolved, CMRouteError, CMRequest, CMResponse,
		CMConnectError, CMUnreachable, CMRejected, CMEstablished, CMDisconnected, CMDeviceRemoved),
	Values("IBV_LINK_LAYER_", "UNSPECIFIED INFINIBAND ETHERNET", driver.LinkUnspecified, driver.LinkInfiniBand, driver.LinkEthernet),
	Values("IBV_ACCESS_", "LOCAL_WRITE REMOTE_WRITE REMOTE_READ REMOTE_ATOMIC MW_BIND RELAXED_ORDERING",
		driver.LocalWrite, driver.RemoteWrite, driver.RemoteRead, driver.RemoteAtomic, driver.WindowBind, driver.RelaxedOrdering),
	Values("IBV_QPS_", "RESET INIT RTR RTS SQD SQE ERR",
		driver.StateReset, driver.StateInit, driver.StateRTR, driver.StateRTS, driver.StateSQDrained, driver.StateSQError, driver.StateError),
	Values("IBV_QP_", "STATE ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT RETRY_CNT RNR_RETRY RQ_PSN "+
		"MAX_QP_RD_ATOMIC MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC DEST_QPN",
		driver.AttrState, driver.AttrAccess, driver.AttrPKeyIndex, driver.AttrPort, driver.AttrQKey, driver.AttrPath, driver.AttrMTU,
		driver.AttrTimeout, driver.AttrRetries, driver.AttrRNRRetries, driver.AttrRecvPSN, driver.AttrMaxReadsIssued,
		driver.AttrMinRNRTimer, driver.AttrSendPSN, driver.AttrMaxReadsServed, driver.AttrDestQPN),
	Values("IBV_WR_", "RDMA_WRITE RDMA_WRITE_WITH_IMM SEND SEND_WITH_IMM RDMA_READ ATOMIC_CMP_AND_SWP ATOMIC_FETCH_AND_ADD "+
		"LOCAL_INV BIND_MW SEND_WITH_INV",
		driver.OpWrite, driver.OpWriteImm, driver.OpSend, driver.OpSendImm, driver.OpRead, driver.OpCompareAndSwap, driver.OpFetchAdd,
		driver.OpInvalidate, driver.OpBind, driver.OpSendInvalidate),
	Values("IBV_SEND_", "FENCE SIGNALED SOLICITED INLINE", driver.Fence, driver.Signaled, driver.Solicited, driver.Inline),
	Values("IBV_WC_", "SEND RDMA_WRITE RDMA_READ COMP_SWAP FETCH_ADD BIND_MW LOCAL_INV RECV RECV_RDMA_WITH_IMM",
		driver.DidSend, driver.DidWrite, driver.DidRead, driver.DidCompareAndSwap, driver.DidFetchAdd, driver.DidBind,
		driver.DidInvalidate, driver.DidRecv, driver.DidRecvWriteImm),
	Values("IBV_WC_", "GRH WITH_IMM WITH_INV", driver.WithGRH, driver.WithImm, driver.WithInvalidate),
	{
		"offsetof(struct ibv_qp_init_attr, cap) == offsetof(struct ibv_qp_init_attr_ex, cap)",
		"offsetof(struct ibv_qp_init_attr, qp_type) == offsetof(struct ibv_qp_init_attr_ex, qp_type)",
		"offsetof(struct ibv_send_wr, imm_data) == offsetof(struct ibv_send_wr, invalidate_rkey)",
		"offsetof(struct ibv_wc, imm_data) == offsetof(struct ibv_wc, invalidated_rkey)",
		"__builtin_types_compatible_p(__typeof__(ibv_reg_dmabuf_mr), struct ibv_mr *(struct ibv_pd *, uint64_t, size_t, uint64_t, int, int))",
		"__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__",
	},
}

// Compile asks the C compiler whether the claims hold, and returns its complaints.
func Compile(t *testing.T, claims []string) (string, error) {
	t.Helper()
	var source strings.Builder
	source.WriteString(`#include <stddef.h>
#include <infiniband/verbs.h>
#include <infiniband/mlx5dv.h>
#include <rdma/rdma_cma.h>
#define MEMBER(type, member) __typeof__(((type *)0)->member)
`)
	for _, claim := range claims {
		fmt.Fprintf(&source, "_Static_assert(%s, %q);\n", claim, claim)
	}
	cc := exec.CommandContext(t.Context(), "gcc", "-fsyntax-only", "-xc", "-")
	cc.Stdin = strings.NewReader(source.String())
	out, err := cc.CombinedOutput()
	return string(out), err
}

func TestHeaders(t *testing.T) {
	var claims []string
	for _, m := range mirrors {
		claims = append(claims, m.claims()...)
	}
	for _, group := range constants {
		claims = append(claims, group...)
	}
	if out, err := Compile(t, claims); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	t.Logf("%d claims hold", len(claims))
}

func TestHeadersNoticeAMisplacedField(t *testing.T) {
	type swapped struct {
		Addr     uint64
		Key, Len uint32
	}
	out, err := Compile(t, whole[swapped]("struct ibv_sge").claims())
	if err == nil || !strings.Contains(out, "offsetof(struct ibv_sge, lkey) == 8") {
		t.Fatalf("the compiler accepted a wrong layout: %v\n%s", err, out)
	}
}
