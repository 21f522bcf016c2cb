// Send queues, as libmlx5 writes them (rdma-core: providers/mlx5/qp.c).
#include "simcard.h"

enum { SEGMENT = 16, MAX_WQE = 1024, FOREVER = 7 };

// The requests that have gone out, from the first unanswered read or atomic on. Answers come as
// late as they may: after later requests, up to a fence or the limit on reads in flight.
static struct {
	struct request requests[64];
	u32 n, reads;
} flight;

// copy_wqe returns its size. It may wrap round the end of the queue.
static u32 copy_wqe(const struct qp *qp, u8 wqe[MAX_WQE]) {
	u32 size = MLX5_SEND_WQE_BB;
	for (u32 block = 0; block * MLX5_SEND_WQE_BB < size; block++) {
		memcpy(wqe + block * MLX5_SEND_WQE_BB, qp->sends + ((qp->sends_taken + block) & (qp->send_blocks - 1)) * MLX5_SEND_WQE_BB, MLX5_SEND_WQE_BB);
		size = SEGMENT * (be32toh(((struct mlx5_wqe_ctrl_seg *)wqe)->qpn_ds) & 0x3f);
	}
	return size;
}

static void parse_address(const struct card *card, const struct mlx5_wqe_av *av, struct request *r) {
	bool ethernet = card->link_layer == IBV_LINK_LAYER_ETHERNET;
	u32 grh = be32toh(av->grh_gid_fl);
	r->destination = be32toh(av->dqp_dct) & 0xffffff;
	r->qkey = be32toh(av->key.qkey.qkey);
	r->dc_key = be64toh(av->key.dc_key);
	r->path = (path){
		.dlid = be16toh(av->rlid), .sl = (av->stat_rate_sl & 0xf) >> ethernet, .is_global = ethernet || grh >> 30 & 1,
		.sgid_index = grh >> 20 & 0xff, .flow_label = grh & 0xfffff, .traffic_class = av->tclass, .hop_limit = av->hop_limit,
	};
	memcpy(r->path.dgid, av->rgid, sizeof av->rgid);
}

static int parse_data(struct qp *qp, u8 *at, const u8 *end, struct request *r) {
	for (; at < end; at += SEGMENT) {
		const struct mlx5_wqe_data_seg *data = (void *)at;
		u32 count = be32toh(data->byte_count);
		struct span *span = &r->local[r->nlocal++];
		if (count & MLX5_INLINE_SEG) {
			*span = (struct span){at + sizeof count, count & ~MLX5_INLINE_SEG};
			r->length += span->length;
			break;
		}
		r->length += span->length = count ? count : 1u << 31;
		if (!resolve_region(qp->pd, be32toh(data->lkey), be64toh(data->addr), fetches(r->opcode) ? IBV_ACCESS_LOCAL_WRITE : 0, span))
			return MLX5_CQE_SYNDROME_LOCAL_PROT_ERR;
	}
	const struct card *card = qp->object.card;
	bool fits = is_atomic(r->opcode) ? r->length == sizeof(u64) : r->length <= (qp->service == UD ? 128u << card->mtu : card->max_message);
	return fits ? 0 : MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR;
}

static int parse(struct qp *qp, u8 *wqe, u32 size, struct request *r) {
	u8 *at = wqe + sizeof(struct mlx5_wqe_ctrl_seg);
	r->path = qp->attr.dest;
	r->destination = qp->attr.dest_qp_num;
	if (qp->service == UD || qp->service == DCI) {
		parse_address(qp->object.card, (void *)at, r);
		at += sizeof(struct mlx5_wqe_av);
	}
	if (is_write(r->opcode) || fetches(r->opcode)) {
		const struct mlx5_wqe_raddr_seg *remote = (void *)at;
		r->remote_address = be64toh(remote->raddr);
		r->remote_key = be32toh(remote->rkey);
		at += sizeof *remote;
	}
	if (is_atomic(r->opcode)) {
		const struct mlx5_wqe_atomic_seg *atomic = (void *)at;
		r->operand = be64toh(atomic->swap_add);
		r->compare = be64toh(atomic->compare);
		at += sizeof *atomic;
	}
	return parse_data(qp, at, wqe + size, r);
}

// In nanoseconds: 10 µs, 20, 30, 40, 60, 80, 120 and so on, with 0 as the longest.
static u64 rnr_delay(u8 code) {
	code = code ? code : 32;
	return code == 1 ? 10000 : (code % 2 ? 15000ull : 10000ull) << code / 2;
}

// retry returns the obstacle while the queue pair's retries last, and then a syndrome.
static int retry(struct qp *qp, const struct request *r, int obstacle) {
	bool lost = obstacle == LOST, fresh = qp->obstacle != obstacle;
	qp->obstacle = obstacle;
	if (obstacle == HELD || (lost ? !qp->attr.timeout : qp->attr.rnr_retry == FOREVER))
		return obstacle;
	u64 time = now();
	if (fresh)
		qp->gives_up_at = time + (lost ? (4096ull << qp->attr.timeout) * (qp->attr.retry_cnt + 1) : rnr_delay(r->peer->attr.min_rnr_timer) * qp->attr.rnr_retry);
	if (time >= qp->gives_up_at)
		return lost ? MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR : MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR;
	wake_at(qp->gives_up_at);
	return obstacle;
}

static void count(struct counts *counts, const struct request *r) {
	counts->bytes += r->length;
	if (is_write(r->opcode))
		counts->writes++;
	else if (is_atomic(r->opcode))
		counts->atomics++;
	else if (fetches(r->opcode))
		counts->reads++;
	else
		counts->sends++;
}

static int issue(struct qp *qp, u8 *wqe, u32 size, struct request *r) {
	if (qp->attr.qp_state == IBV_QPS_ERR)
		return MLX5_CQE_SYNDROME_WR_FLUSH_ERR;
	if (r->opcode == MLX5_OPCODE_UMR)
		return change_window(qp, wqe) ? 0 : MLX5_CQE_SYNDROME_MW_BIND_ERR;
	int outcome = parse(qp, wqe, size, r);
	if (outcome)
		return outcome;
	if (!(outcome = route(qp, r)) && !(outcome = respond(qp, r, flight.reads)))
		count(&qp->object.card->counts, r);
	if (qp->service == UC || qp->service == UD) // nothing comes back
		return outcome == HELD ? HELD : 0;
	if (outcome < 0)
		return retry(qp, r, outcome);
	qp->obstacle = 0;
	return outcome;
}

// land completes the requests in flight, in order. Those after a failure are flushed.
static void land(struct qp *qp) {
	bool failed = false;
	for (struct request *r = flight.requests; r < flight.requests + flight.n; r++) {
		int syndrome = failed ? MLX5_CQE_SYNDROME_WR_FLUSH_ERR : r->outcome;
		if (!syndrome && fetches(r->opcode))
			syndrome = finish_fetch(r);
		if (r->opcode == MLX5_OPCODE_RDMA_READ)
			__atomic_add_fetch(&qp->reads_retired, read_queue_bytes(r->nlocal), __ATOMIC_RELEASE);
		if (syndrome) {
			failed = true;
			fail(qp);
			complete_in_error(qp->send_cq, qp, MLX5_CQE_REQ_ERR, r->counter, syndrome);
		} else if (r->flags & MLX5_WQE_CTRL_CQ_UPDATE) {
			struct mlx5_cqe64 entry = {.byte_cnt = htobe32(r->length), .sop_drop_qpn = htobe32(r->opcode << 24)};
			complete(qp->send_cq, qp, &entry, MLX5_CQE_REQ, r->counter, false);
		}
	}
	flight.n = flight.reads = 0;
}

// step takes the next request from the queue, unless that meets an obstacle.
static bool step(struct qp *qp) {
	_Alignas(MLX5_SEND_WQE_BB) u8 wqe[MAX_WQE];
	u32 size = copy_wqe(qp, wqe);
	const struct mlx5_wqe_ctrl_seg *control = (void *)wqe;
	u8 opcode = be32toh(control->opmod_idx_opcode) & 0xff;
	if (control->fm_ce_se & MLX5_WQE_CTRL_FENCE || flight.n == LENGTH(flight.requests) || (fetches(opcode) && flight.reads >= qp->attr.max_rd_atomic))
		land(qp);
	struct request *r = &flight.requests[flight.n];
	r->opcode = opcode;
	r->flags = control->fm_ce_se;
	r->counter = qp->sends_taken;
	r->immediate = control->imm;
	r->length = r->nlocal = 0;
	if ((r->outcome = issue(qp, wqe, size, r)) < 0)
		return false;
	qp->sends_taken += (size + MLX5_SEND_WQE_BB - 1) / MLX5_SEND_WQE_BB;
	flight.n++;
	flight.reads += fetches(opcode);
	if (r->outcome || !flight.reads)
		land(qp);
	return true;
}

static bool may_send(const struct qp *qp) {
	return qp->send_blocks && (qp->attr.qp_state == IBV_QPS_RTS || qp->attr.qp_state == IBV_QPS_ERR);
}

bool notice_sends(struct qp *qp) {
	u16 before = qp->sends_seen;
	if (may_send(qp))
		qp->sends_seen = read_doorbell(&qp->doorbell[MLX5_SND_DBR]);
	return qp->sends_seen != before;
}

bool run_sends(struct qp *qp) {
	bool worked = false;
	while (qp->sends_taken != qp->sends_seen && step(qp))
		worked = true;
	land(qp);
	return worked;
}
